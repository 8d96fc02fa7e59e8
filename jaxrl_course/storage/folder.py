"""The run folder: its manifest, its lock and its tables. docs/formats.md describes the layout."""

import contextlib
import dataclasses
import datetime
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxrl_course.catalog import registry
from jaxrl_course.catalog.presets import earlier_presets
from jaxrl_course.core.errors import InputError
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.experiment.describe import NotStored, describe, differences, rebuild
from jaxrl_course.experiment.outcome import Outcome
from jaxrl_course.storage import checkpoint, files, migrations, npz
from jaxrl_course.storage.checkpoint import Arrays
from jaxrl_course.storage.provenance import git_commit, versions

MANIFEST, INPUTS, CHECKPOINTS = "manifest.json", "inputs.npz", "checkpoints"
RUNS, METRICS = "runs.csv", "metrics.csv"
_VERSION = "format_version"
_IDENTITY = ("agent", "task", "steps", "seeds", "sweep", "eval_episodes", "log_points")


class Folder:
    """One experiment on disk. With several hosts all read it, and only the first writes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.local_folder(path)
        self.manifest: dict[str, Any] = {}
        self.writes = jax.process_index() == 0

    def series(self, wave: int) -> Path:
        return self.path / CHECKPOINTS / f"wave-{wave}"

    def read(self) -> dict[str, Any]:
        file = self.path / MANIFEST
        if not file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {MANIFEST}.")
        try:
            manifest = json.loads(file.read_bytes())
            version = int(manifest["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged, or is not a run's manifest: {error}.") from error
        self._check_version(version)
        if missing := [name for name in (*_IDENTITY, "waves") if name not in manifest]:
            raise InputError(f"{file} is damaged: it has no {', '.join(missing)}.")
        self.manifest = migrations.upgrade_description(manifest)
        self.manifest["format_version"] = migrations.FORMAT_VERSION
        return self.manifest

    def _check_version(self, version: int) -> None:
        if not 1 <= version <= migrations.FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this jaxrl-course reads up to "
                f"version {migrations.FORMAT_VERSION}. Upgrade jaxrl-course to open it."
            )

    def save(self, wave: int, outcome: Outcome, replay: Arrays) -> None:
        """Add a checkpoint. Each has its own version, since a resumed folder holds older ones."""
        if self.writes:
            run = outcome.arrays | {_VERSION: np.array([migrations.FORMAT_VERSION], np.int32)}
            checkpoint.save(self.series(wave), outcome.iteration, {"run": run, "replay": replay})

    def restore(
        self, wave: int, experiment: Experiment, with_replay: bool = False
    ) -> tuple[Outcome, Arrays] | None:
        """A wave's newest whole checkpoint in today's format, and its replay buffers if asked."""
        saved = checkpoint.restore(self.series(wave), ["run", "replay"] if with_replay else ["run"])
        if saved is None:
            return None
        (iteration, parts), runs = saved, self.manifest["waves"][wave]
        arrays = parts["run"] | parts.get("replay", {})
        version = int(arrays.pop(_VERSION, [1])[0])
        self._check_version(version)
        _, agent, task = experiment.variant(runs[0])
        arrays = migrations.upgrade_arrays(arrays, version, agent, task)
        replay = checkpoint.under("state.replay", arrays)
        rest = {name: x for name, x in arrays.items() if name not in replay}
        outcome = Outcome(experiment, runs, iteration, rest)
        if '"user_class"' in json.dumps([self.manifest[k] for k in ("agent", "task", "sweep")]):
            outcome.acting_state(0)  # Raises if the user's code has changed under the same name.
        return outcome, replay

    def experiment(self, agent: Any = None, task: Any = None, network: Any = None) -> Experiment:
        """The stored experiment. The arguments supply what was the user's own code."""
        manifest, arrays = self.read(), {}
        given = {"agent": agent, "task": task and registry.make(task), "network": network}
        objects = [x for x in given.values() if x is not None]
        if '"array"' in json.dumps(manifest) and (self.path / INPUTS).exists():
            arrays = npz.read(self.path / INPUTS, "the inputs of a run")
        try:
            experiment = Experiment.of(*(rebuild(manifest[k], arrays, objects) for k in _IDENTITY))
        except NotStored as error:
            raise self._not_stored(error.args[0], given) from None
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} has a damaged {MANIFEST} or {INPUTS}: {error}."
            ) from error
        return experiment

    def _not_stored(self, data: dict[str, Any], given: dict[str, Any]) -> InputError:
        name = data["user_class"]
        what = "task" if f'"{name}"' in json.dumps(self.manifest["task"]) else "network"
        what = "agent" if self.manifest["agent"] == data else what
        message = (
            f"{self.path} was trained with your own {what}, {name}, and a folder stores no code. "
            f"Pass it in again, in Python: rl.load(directory, {what}=...)."
        )
        if given[what] is not None:
            found = differences(data, describe(given[what], {}), what)
            message += f" The one given differs: {'; '.join(found)}."
        return InputError(message)

    def as_it_began(self, experiment: Experiment) -> Experiment:
        """`experiment`, but with the earlier form of its preset if the folder holds that."""
        if not (self.path / MANIFEST).exists():
            return experiment
        for agent in earlier_presets(experiment.agent, experiment.task):
            stored = self.read()["agent"]
            if not any(differences(stored, describe(agent, {}))):
                changes = "; ".join(differences(stored, describe(experiment.agent, {}), "agent"))
                message = f"{self.path} began with an earlier preset, and keeps it: {changes}."
                warnings.warn(message, stacklevel=3)
                return dataclasses.replace(experiment, agent=agent)
        return experiment

    @contextlib.contextmanager
    def claim(self, experiment: Experiment, waves: Sequence[Sequence[int]]) -> Iterator[None]:
        """Lock the folder, and start `experiment` in it or confirm that it holds the same one."""
        with contextlib.ExitStack() as stack:
            if self.writes:
                with self._explained():
                    self.path.mkdir(parents=True, exist_ok=True)
                    try:
                        stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
                    except filelock.Timeout:
                        raise InputError(f"Another process is writing {self.path}.") from None
            arrays: Arrays = {}
            identity = {name: describe(getattr(experiment, name), arrays) for name in _IDENTITY}
            if (self.path / MANIFEST).exists():
                self._confirm(identity)
            else:
                self._create(identity, arrays, waves)
            yield

    def _confirm(self, identity: dict[str, Any]) -> None:
        manifest = self.read()
        found = list(differences({name: manifest[name] for name in _IDENTITY}, identity))
        if not found and list(manifest["sweep"]["items"]) != list(identity["sweep"]["items"]):
            found = ["sweep lists its settings in another order"]
        if found:
            raise InputError(
                f"{self.path} holds a different experiment: {'; '.join(found)}. "
                "Choose another directory."
            )

    def _create(self, identity: dict[str, Any], arrays: Arrays, waves: Any) -> None:
        for name in (CHECKPOINTS, INPUTS, RUNS, METRICS):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} has {name} but no {MANIFEST}. Choose another directory."
                )
        self.manifest = {
            "format_version": migrations.FORMAT_VERSION,
            "status": "running",
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            **dict.fromkeys(("duration_seconds", "compile_seconds", "train_seconds"), 0.0),
            "backend": jax.default_backend(),
            "devices": [device.device_kind for device in jax.devices()],
            "versions": versions(),
            "git_commit": git_commit(),
            **identity,
            "waves": waves,
        }
        if self.writes:
            with self._explained():
                if arrays:
                    files.replace_file(self.path / INPUTS, lambda file: npz.write(file, arrays))
                self._write_manifest()

    def _write_manifest(self) -> None:
        lines = (f"  {json.dumps(k)}: {_json(k, x)}" for k, x in self.manifest.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        files.replace_file(self.path / MANIFEST, lambda file: file.write(text.encode()))

    def update(self, **fields: Any) -> None:
        """Change the manifest's status or times."""
        self.manifest |= fields
        if self.writes:
            with self._explained(), self._skipped_on(PermissionError, MANIFEST):
                self._write_manifest()

    def write_table(self, name: str, table: Any) -> None:
        if self.writes:
            with self._skipped_on(OSError, name):
                files.replace_table(self.path / name, table)

    @contextlib.contextmanager
    def _skipped_on(self, kind: type[OSError], name: str) -> Iterator[None]:
        """The checkpoints are the record, so a file that is open in Excel stops no training."""
        try:
            yield
        except kind as error:
            warnings.warn(
                f"Could not update {self.path / name}: {error.strerror or error}. Is it open in "
                "another program? No result is lost, and a resume writes it again.",
                stacklevel=1,
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Could not write in {self.path}: {error.strerror or error}. "
                "Any earlier checkpoints are whole."
            ) from error


def _json(name: str, value: Any) -> str:
    """Settings one to a line, and long lists of numbers on one."""
    indent = None if name in ("seeds", "waves", "devices") else 2
    return json.dumps(value, indent=indent).replace("\n", "\n  ")
