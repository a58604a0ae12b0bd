"""Plans as text and as JSON."""

from collections.abc import Sequence
from typing import Any

from mpcore.pipeline.picture import picture
from mpcore.pipeline.schedule import make_schedule
from mpcore.planner.advice import overrides, ranks_of
from mpcore.planner.devices import GIB, gibibytes
from mpcore.planner.layout import Candidate
from mpcore.planner.memory import Memory, host_room, margin, snapshot_bytes
from mpcore.planner.search import Plan
from mpcore.planner.timing import Clock
from mpcore.planner.traffic import step_traffic

_MOST_PASSES_DRAWN = 50_000


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "overrides": {key: value for key, value in plan.run.layout.overrides.items() if value is not None},
        "memory_bytes": plan.memory.total,
        "step_time_s": plan.step_time_s,
        "mfu": plan.mfu,
        "memory": plan.memory._asdict(),
    }


def in_brief(run: Candidate) -> str:
    layout = run.layout
    sizes = {"TP": layout.tp, "PP": layout.pp, **({"CP": layout.cp} if layout.cp > 1 else {}), "DP": run.dp}
    return " x ".join(f"{name} {size}" for name, size in sizes.items()) + (f", EP {layout.ep}" * (layout.ep > 1))


def choice(plan: Plan) -> str:
    run = plan.run
    speed = f" and {plan.step_time_s:.3g} s a step" if run.device.is_gpu and run.training else ""
    return (
        f"Planned for {ranks_of(run)}: {in_brief(run)}, with {gibibytes(plan.memory.total)} a rank{speed} predicted.\n"
        f"To keep this layout: {overrides(run)}"
    )


def slow_saves(run: Candidate, memory: Memory) -> list[str]:
    snapshot, room = snapshot_bytes(run, memory), max(host_room(run, memory), 0)
    if not run.config.checkpoint.every or snapshot <= room:
        return []
    return [
        f"a checkpoint's snapshot ({gibibytes(snapshot)} a rank) will not fit in the {gibibytes(room)} of host memory "
        "that is left, so training will wait for each save"
    ]


def as_text(plans: Sequence[Plan]) -> str:
    run, memory = plans[0].run, plans[0].memory
    train, layout = run.config.train, run.layout
    unit, unit_name = (GIB, "GiB") if memory.total >= GIB else (2**20, "MiB")
    rows = [{"#": str(number)} | _row(plan, unit) for number, plan in enumerate(plans, 1)]
    columns = [[name, *(row[name] for row in rows)] for name in rows[0] if any(row[name] != "-" for row in rows)]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    moved = sorted(step_traffic(run).items(), key=lambda item: -item[1])
    lines = [
        f"{train.global_batch_size} x {train.seq_length} tokens a step, in {train.precision}, on {ranks_of(run)}",
        "",
        *("  ".join(cells) for cells in zip(*padded, strict=True)),
        "",
        f"Memory is in {unit_name}, on the fullest rank. Plan 1 also needs {gibibytes(margin(run, memory))} of margin.",
        *(f"In plan 1, {note}." for note in slow_saves(run, memory)),
    ]
    if large := [(key, size / run.world_size) for key, size in moved if size / run.world_size >= 2**20]:
        listed = ", ".join(f"{axis.upper()} {kind.replace('_', '-')} {gibibytes(n)}" for (kind, axis), n in large)
        lines.append(f"A rank's collectives in a step of plan 1: {listed}.")
    if layout.pp > 1 and layout.pp * run.chunks * run.batching[0] <= _MOST_PASSES_DRAWN:
        clock, schedule = Clock(run), make_schedule(layout.schedule, layout.pp, run.chunks, run.batching[0])
        lines += ["", picture(schedule, clock.stages, clock.message)]
    lines += ["", "To use one, add its overrides:"]
    return "\n".join(lines + [f"{n}  {overrides(plan.run) or '(none)'}" for n, plan in enumerate(plans, 1)])


def _row(plan: Plan, unit: int) -> dict[str, str]:
    run, layout, memory = plan.run, plan.run.layout, plan.memory
    sizes = {"TP": layout.tp, "PP": layout.pp, "CP": layout.cp, "EP": layout.ep if run.model.moe else "-", "DP": run.dp}
    held = {"state": memory.state, "activ.": memory.activations, "buffers": memory.buffers, "total": memory.total}
    group = f"/{layout.shard_group_size}" if layout.shard_group_size else ""
    return {
        **{name: str(size) for name, size in sizes.items()},
        "schedule": f"{layout.schedule} x{run.chunks}" if layout.pp > 1 else "-",
        "micro": str(run.batching[1]),
        "recompute": layout.recompute,
        "sharded": f"all{group}" if layout.shard_parameters else f"optimizer{group}" if group else "-",
        "step s": f"{plan.step_time_s:.3g}" if plan.step_time_s < 100 else f"{plan.step_time_s:.0f}",
        "MFU": f"{plan.mfu:.0%}",
        **{name: f"{size / unit:.1f}" if size else "-" for name, size in (held | {"host": memory.offloaded}).items()},
    }
