"""The subjects under which `--help` and the reference list the settings, the common ones first."""

from collections.abc import Iterable

_SUBJECTS = {
    "common": "env env_kwargs total_frames num_envs seed run_dir lr gamma hidden_sizes compile",
    "the run": "total_episodes stop_at_return label preset init_from loggers device threads",
    "updates": "minibatch_size accumulate micro_batch_size epochs optimizer critic_lr "
    "max_grad_norm inverse_dynamics_weight allow_unused",
    "on-policy learning": "frames_per_batch gae_lambda clip_epsilon target_kl entropy_coeff "
    "critic_coeff standardize_advantages normalize_rewards curiosity curiosity_weight curiosity_lr",
    "off-policy learning": "updates_per_frame warmup_frames collection_steps frames_per_iteration "
    "tau n_step buffer_size buffer_dir prioritized_replay priority_exponent importance_exponent",
    "Q-learning": "epsilon double_q td_loss td_lambda target_update_every mixing mixer_size",
    "actor-critics": "initial_alpha target_entropy exploration_noise target_noise "
    "target_noise_clip policy_delay num_critics",
    "networks": "activation normalize_observations initial_std squash_actions share_encoder memory "
    "memory_size sequence_length actor_observations critic_observations behavior_version",
    "networks of teams": "share_parameters agent_ids centralized_critic actor_network "
    "critic_network attention_radius agent_positions",
    "groups and opponents": "groups teams members frozen played_by self_play pool_size pool_every "
    "inactive_rewards",
    "environments": "max_episode_steps continuous_actions multidiscrete_actions frame_stack "
    "action_masks atari curriculum env_state scenario_state env_workers replay_episodes "
    "unread_entries check_scenario",
    "evaluation and checkpoints": "eval_episodes eval_every eval_max_steps checkpoint_every "
    "keep_checkpoints",
}
OWN = "this recipe's own"


def by_subject(names: Iterable[str]) -> dict[str, list[str]]:
    """Those that a user's recipe has added come right after the common ones."""
    given = list(names)
    found = {subject: [x for x in own.split() if x in given] for subject, own in _SUBJECTS.items()}
    added = [name for name in given if not any(name in own for own in found.values())]
    ordered = {"common": found["common"], OWN: added} | found
    return {subject: own for subject, own in ordered.items() if own}
