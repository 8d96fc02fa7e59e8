"""What other libraries call our settings, so that the error for one of their names gives ours.

These are the names in Stable-Baselines3, CleanRL, PureJaxRL, rejax, Brax and TRL.
"""

from collections.abc import Collection

# ours -> theirs. A name under two of ours means the first that an agent or a task has.
_THEIRS = {
    "trace_lambda": "gae_lambda lam lambda_ q_lambda td_lambda",
    "entropy_coef": "ent_coef entropy_cost entropy_coeff",
    "initial_temperature": "ent_coef alpha init_alpha",
    "value_coef": "vf_coef value_loss_coef",
    "clip_range": "clip_coef clip_eps clipping_epsilon clip_param",
    "epochs": "n_epochs update_epochs num_epochs num_updates_per_batch",
    "minibatches": "num_minibatches nminibatches batch_size minibatch_size",
    "rollout_length": "n_steps num_steps unroll_length",
    "n_steps": "n_step",
    "num_envs": "n_envs",
    "gamma": "discount discounting discount_factor",
    "learning_rate": "lr policy_lr q_lr alpha",
    "anneal_learning_rate": "anneal_lr",
    "hidden": "net_arch policy_kwargs hidden_layer_sizes hidden_sizes",
    "activation": "activation_fn",
    "warmup_steps": "learning_starts fill_buffer min_replay_size",
    "buffer_size": "max_replay_size replay_size",
    "updates_per_step": "gradient_steps train_freq train_frequency grad_updates_per_step",
    "target_period": "target_update_interval target_network_frequency target_update_freq",
    "batch_size": "buffer_batch_size",
    "optimizer": "optimizer_class optimizer_kwargs",
    "tau": "polyak",
    "epsilon_start": "exploration_initial_eps start_e eps_start",
    "epsilon_end": "exploration_final_eps end_e eps_end eps_finish epsilon_finish",
    "target_noise": "target_policy_noise policy_noise",
    "target_noise_clip": "noise_clip",
    "policy_delay": "policy_frequency",
    "exploration_noise": "action_noise",
    "critics": "n_critics num_critics",
    "hindsight": "n_sampled_goal replay_buffer_class",
    "initial_std": "log_std_init",
    "double": "ddqn double_q",
    "atoms": "n_atoms n_quantiles",
    "value_min": "v_min",
    "value_max": "v_max",
    "normalize_observations": "norm_obs normalize_env",
    "normalize_rewards": "norm_reward",
    "reward_scale": "reward_scaling",
    "max_steps_in_episode": "max_episode_steps episode_length max_turns",
    "kl_coef": "beta",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length",
    "ratio": "importance_sampling_level",
    "lora_targets": "target_modules",
    "remat": "gradient_checkpointing",
}
# Where the same value would mean something else.
_CAUTIONS = {
    "batch_size": ", which counts the minibatches: num_envs * rollout_length / batch_size",
    "minibatch_size": ", which counts them: num_envs * rollout_length / minibatch_size",
    "train_freq": ", which is gradient_steps / train_freq",
    "train_frequency": ", which is 1 / train_frequency",
    "gradient_steps": ", which is gradient_steps / train_freq",
    "log_std_init": ", which is exp(log_std_init)",
    "replay_buffer_class": ", which counts the relabelled goals for each real one",
    "polyak": ", which is 1 - polyak",
    "policy_kwargs": ", with activation and network beside it",
    "action_noise": ", which is a standard deviation",
}
_OF_RUN = {"total_timesteps": "steps", "num_timesteps": "steps", "seed": "seeds"}


def advice_for(name: str, settings: Collection[str]) -> str | None:
    """A sentence that gives our name for another library's, if it is among `settings`."""
    name = name.lower()  # PureJaxRL's are in capitals.
    if name in _OF_RUN:
        return f"Give it to the run, as {_OF_RUN[name]}."
    for ours, theirs in _THEIRS.items():
        if ours in settings and name in theirs.split():
            return f"Here it is called {ours}{_CAUTIONS.get(name, '')}."
    return None
