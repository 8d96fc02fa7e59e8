"""bench throughput, bench seeds and bench straggler."""

from typing import Any

from jaxrl_course.cli.arguments import Arguments, add_plot, command
from jaxrl_course.cli.output import save_plot, show, table
from jaxrl_course.core.errors import InputError

_WORKLOADS = [
    "constant",
    "uniform",
    "geometric",
    "log-normal",
    "pareto",
    "CartPole-v1",
    "Breakout-MinAtar",
]


def register(commands: Any) -> None:
    group = commands.add_parser("bench", help="Measure throughput, seeds a second, or stragglers.")
    benchmarks = group.add_subparsers(required=True, metavar="BENCHMARK")
    counts = {"type": int, "nargs": "+", "metavar": "N"}
    parsers = [command(benchmarks, run.__name__, run) for run in (throughput, seeds, straggler)]
    for parser in parsers:
        parser.add_argument(
            "--repeats", type=int, default=3, metavar="N", help="timings of each row"
        )
        add_plot(parser, "a picture of the results")

    add = parsers[0].add_argument
    add(
        "--agents",
        nargs="+",
        default=["environment", "ppo", "dqn", "sac"],
        help="`environment` is no agent",
    )
    add("--env", help="default CartPole-v1, or Pendulum-v1 for sac, td3 and ddpg")
    add("--lanes", default=[1, 16, 256, 4096, 16384], **counts)
    add("--seconds", type=float, default=0.5, metavar="S", help="aimed length of one timing")

    add = parsers[1].add_argument
    add("--agent", default="ppo")
    add("--env", default="CartPole-v1")
    add("--seeds", default=[1, 4, 16, 64, 256, 1024], **counts)
    add("--steps", type=int, metavar="N", help="default: the preset's")
    add("--solved", type=float, metavar="RETURN", help="default 475 for CartPole-v1")

    add = parsers[2].add_argument
    parsers[2].set_defaults(repeats=None)  # 3, or 1 for a language model
    source = parsers[2].add_mutually_exclusive_group().add_argument
    source("--durations", type=float, nargs="+", metavar="T", help="schedule these, in order")
    source("--file", metavar="FILE", help="or those in a CSV, xlsx, JSON or Parquet file")
    source("--training", action="store_true", help="only train on simulators with uneven steps")
    source(
        "--model",
        nargs="?",
        const="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="MODEL",
        help="only sample replies from this language model (default %(const)s)",
    )
    add("--column", default="duration", help="of that file (default duration)")
    add("--workers", type=int, default=4, metavar="N", help="default 4")
    add(
        "--measure",
        type=float,
        nargs="?",
        const=2.0,
        metavar="S",
        help="also run real workers, for S seconds",
    )
    add("--workloads", nargs="+", help="on the device: " + ", ".join(_WORKLOADS))
    add("--lanes", help="default 4 32 256 4096; real tasks stop at 256; a model has 16", **counts)


def _report(args: Arguments, report: dict[str, Any], figure: str, more: str = "") -> None:
    from jaxrl_course.bench import figures

    machine = report["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    footer = (
        f"{machine['devices']}, {machine['processor']}, {machine['cores']} cores; {versions}.\n"
        f"Seconds are medians of {args.repeats}, and spread is their range over the median. "
        f"The process peaked at {report['process_peak_mib']:,.0f} MiB."
    )
    show(args, report, lambda: f"{table(report['rows'])}\n{more}{footer}")
    save_plot(args.plot, lambda: getattr(figures, figure)(report["rows"]))


def throughput(args: Arguments) -> None:
    """Environment steps a second, alone and in training, as environments grow."""
    from jaxrl_course.bench.throughput import throughput

    _report(
        args,
        throughput(args.agents, args.env, args.lanes, args.seconds, args.repeats),
        "throughput",
    )


def seeds(args: Arguments) -> None:
    """Seeds and solved seeds a second, as seeds grow."""
    from jaxrl_course.bench.throughput import seeds

    _report(
        args,
        seeds(args.agent, args.env, args.seeds, args.steps, args.solved, args.repeats),
        "seeds",
    )


def straggler(args: Arguments) -> None:
    """What waiting for the slowest rollout costs.

    With durations it schedules them. Without, it times the three collectors on the device,
    real workers on the durations 1 1 2 8, and PPO on simulators whose steps take uneven times.
    With a language model, it times that model's replies of heavy-tailed length.
    """
    from jaxrl_course import language, plotting
    from jaxrl_course.analysis import stragglers
    from jaxrl_course.bench import generation, measure, straggler, uneven

    if args.repeats is None:
        args.repeats = 1 if args.model else 3
    if args.plot and (args.training or args.model):
        flag = "--training" if args.training else "--model"
        raise InputError(f"{flag} gives a table, and no picture: leave out --plot.")
    if args.model:
        sizes = args.workloads or ["log-normal", "pareto"], args.lanes or [16], args.repeats
        rows = generation.waiting_and_refilling(language.load(args.model), *sizes)
        return show(args, measure.report(rows), lambda: table(rows))
    if args.training:
        rows = uneven.in_training(args.workers)
        return show(args, {"training": rows}, lambda: table(rows))
    given = stragglers.read_durations(args.file, args.column) if args.file else args.durations
    durations = [1, 1, 2, 8] if given is None else given
    host = straggler.on_host(
        durations, args.workers, args.measure or (2.0 if given is None else None)
    )
    text = table([{"schedule": mode, **row} for mode, row in host.items()])
    if given is None:
        report = measure.report(
            straggler.on_device(args.workloads or _WORKLOADS, args.lanes, args.repeats)
        )
        rows = uneven.in_training(args.workers)
        more = f"\nReal workers, durations 1 1 2 8:\n{text}\n"
        more += f"\nPPO on Gymnasium workers, and their utilization:\n{table(rows)}\n\n"
        _report(args, report | host | {"training": rows}, "collectors", more)
    else:
        show(args, host, lambda: text)
        save_plot(
            args.plot,
            lambda: plotting.timelines(
                {m: stragglers.schedule(given, args.workers, m) for m in host}
            ),
        )
