"""How a run is watched."""

from mpcore.config.section import Count, Section, Text


class MonitorConfig(Section):
    tensorboard: bool = False
    wandb_project: Text | None = None
    profile_steps: tuple[Count, ...] = ()
    memory_snapshot_steps: tuple[Count, ...] = ()
