"""The peak of a rank's activations: what each pass keeps and what it holds for a moment, along the real schedule."""

from functools import cached_property, lru_cache
from typing import NamedTuple

from mpcore.config.layout import ScheduleName
from mpcore.kernels import GPU_LOSS_CHUNK_TOKENS, Kernels
from mpcore.pipeline.schedule import rank_passes, shortened
from mpcore.planner.layout import Candidate
from mpcore.planner.parameters import sizes

_CPU_BLOCK = 1 << 18  # the logits that an uncompiled loss converts at once
_HASHING = 18  # what the int64 steps of an uncompiled dropout's mask add, in traced bytes for each element


@lru_cache(maxsize=4096)
def _passes(name: ScheduleName, pp: int, chunks: int, count: int, rank: int) -> list[int]:
    """As 3 x chunk + kind, which is small enough to keep."""
    passes = rank_passes(name, pp, chunks, shortened(pp, chunks, count), rank)
    return [3 * (stage // pp) + kind for kind, stage, _ in passes]


def gloo_terms(size: int, ranks: int) -> int:
    """What gloo's reduce-scatter holds: the other ranks' terms, and their sum."""
    return size if ranks > 2 else size * (ranks - 1) // 2


class Course(NamedTuple):
    """What some work does to the bytes in use, relative to its start."""

    change: int = 0
    peak: int = 0

    def then(self, other: "Course") -> "Course":
        return Course(self.change + other.change, max(self.peak, self.change + other.peak))

    def times(self, count: int) -> "Course":
        return Course(count * self.change, self.peak + max((count - 1) * self.change, 0)) if count else Course()


class Activations:
    """Sizes are in bytes, for one micro batch. Routing is taken to be even."""

    def __init__(self, run: Candidate) -> None:
        self.run, self.sizes, model = run, sizes(run), run.model
        self.selective, self.full = (run.layout.recompute == name for name in ("selective", "full"))
        self.on_cpu = not run.device.is_gpu
        self.compiled = not self.on_cpu if run.config.train.compile == "auto" else run.config.train.compile
        # Uncompiled, an operation's torch definition keeps its intermediate results.
        self.eager = self.on_cpu and not self.compiled
        self.hidden, self.residual = run.hidden, run.residual
        self.gathered = self.hidden if run.token_shares > 1 else 0
        # A sum over TP holds its term and its result.
        scattering = self.residual + (gloo_terms(self.hidden, run.layout.tp) if self.on_cpu else 0)
        self.summing = self.hidden + (scattering if self.gathered else 0)
        self.ffn = run.tokens * run.top_k * self.sizes.ffn * run.width
        self.up = self.ffn * (2 if model.activation == "swiglu" else 1)
        self.routed = run.top_k * self.hidden
        self.projected = run.tokens * (run.heads[0] + 2 * run.heads[1]) * model.head_size * run.width
        self.qkv, self.attended = run.exchanged_heads

    def peak(self, pp_rank: int) -> int:
        run, pp = self.run, self.run.layout.pp
        courses = [course for stage in range(pp_rank, len(run.stage_layers), pp) for course in self._stage(stage)]
        messages = self.residual * (0 if pp == 1 else 2 if pp_rank == pp - 1 else 3)
        if not run.training:
            return messages + max(self._forward.peak, self._output.peak)
        held = peak = 0
        for index in _passes(run.layout.schedule, pp, run.chunks, run.batching[0], pp_rank):
            change, rise = courses[index]
            held, peak = held + change, max(peak, held + rise)
        return messages + peak

    @property
    def kept_by_layer(self) -> int:
        return self.residual if self.full else self._kept

    def _stage(self, stage: int) -> tuple[Course, Course, Course]:
        run, layers = self.run, self.run.stage_layers[stage]
        deferred = self._deferred if run.defers and stage else 0
        forward, backward = self._forward.times(layers), self._backward(deferred).times(layers)
        forward, backward = Course(self._angles).then(forward), backward.then(Course(-self._angles))
        if stage == len(run.stage_layers) - 1:
            forward = forward.then(self._output)
            backward = Course(-self._output.change).then(backward)
        if stage == 0:
            backward = backward.then(Course(0, self.residual + self.hidden * (1 + 2 * (run.width == 2))))
        return forward, backward, Course(-layers * deferred, (self.ffn + 2 * self.gathered) * bool(layers))

    def _norm(self, size: int, remade: bool) -> int:
        """What a norm and the linear layer after it keep."""
        if not self.eager or self.run.model.normalization == "layernorm":
            return size * (1 if remade else 2)
        in_fp32 = size * 4 // self.run.width
        return 2 * in_fp32 + (0 if remade and size == in_fp32 else size)

    @cached_property
    def _angles(self) -> int:
        run = self.run
        positions = run.tokens * run.layout.cp // (1 if run.config.data.document_mask else run.batching[1])
        return 4 * positions * run.model.head_size if run.model.position_embedding == "rope" else 0

    @cached_property
    def _dropout(self) -> int:
        return self.residual // self.run.width if self.run.model.dropout else 0

    @cached_property
    def _attention_kept(self) -> int:
        run = self.run
        log_sums = 4 * self.attended // (run.model.head_size * run.width)
        joined = self.attended if self.on_cpu and run.config.data.document_mask else 0  # from each document's part
        head_norms = self._norm(self.projected, True) if run.model.qk_norm else 0
        norms = self._norm(self.residual, self.selective) + head_norms
        qkv = 3 * self.attended if run.width == 4 and not self.on_cpu else self.qkv  # that kernel has no grouped form
        return norms + qkv + self.attended + log_sums + joined + self._dropout

    @cached_property
    def _mlp_kept(self) -> int:
        moe, gate = self.run.model.moe, self.ffn * (self.eager and self.up > self.ffn)
        inner = self.up + gate + (0 if self.selective else self.ffn) + self._dropout
        if not moe:
            return self._norm(self.residual, self.selective) + inner
        routes = self.run.tokens * (4 * moe.num_experts + 48 * moe.top_k)
        return self._norm(self.residual, False) - self.residual + self.hidden + 2 * self.routed + routes + inner

    @cached_property
    def _kept(self) -> int:
        return self._attention_kept + self._mlp_kept

    @cached_property
    def _mlp_deferred(self) -> int:
        """Each linear layer's output gradient, and its input or what remakes that."""
        ends = 2 * self.routed if self.run.model.moe else self.hidden + self.residual
        return ends + self.up + (self.up if self.selective else self.ffn)

    @cached_property
    def _deferred(self) -> int:
        return self.hidden + self.attended + self.projected + self.residual + self._mlp_deferred

    @cached_property
    def _attending(self) -> int:
        """What attention's backward holds. cuDNN sums in fp32, and a CPU in bf16 has about 3.5 blocks of scores."""
        run, (queries, keys) = self.run, self.run.attended_heads
        block = (64 if queries > 2 * keys else 128) * self.attended // run.model.head_size
        scores = 7 * block // 2 if run.width == 2 else 0
        return self.attended + 2 * self.qkv + (scores if self.on_cpu else 4 * self.attended)

    @cached_property
    def _forward(self) -> Course:
        """The peak is at the layer's last sum, or the dropout after it."""
        remade = self.selective * (self.residual + self.ffn)
        working = max(self.summing, 0 if self.compiled else _HASHING * self._dropout)
        peak = self._kept + 3 * self.residual + (3 * self.routed if self.run.model.moe else remade) + working
        return Course(self.kept_by_layer, peak)

    def _backward(self, deferred: int) -> Course:
        run, residual, up, ffn = self.run, self.residual, self.up, self.ffn
        # A CPU forms a bf16 weight gradient before it adds it; so does FP8 anywhere, in fp32.
        product = 4 if run.config.train.precision == "fp8" else 2 * (self.on_cpu and run.width == 2)
        matrix = product * self.sizes.ffn * run.model.hidden_size
        remade = ffn if self.selective else 0
        moments = [
            self.gathered + remade + ffn + matrix,  # the down projection
            remade + up + bool(deferred) * (self.gathered + ffn - remade),  # the activation
            remade - ffn + self.selective * residual + self.gathered + self.summing + matrix * up // ffn,
            self._attending - self._mlp_kept + bool(deferred) * self._mlp_deferred,  # attention
        ]
        if run.model.moe:
            moments.append(self.gathered + 2 * self.routed)
        rise = residual + max(moments)
        if self.full:
            rise = max(rise + self._kept, self._forward.peak - residual) - residual
        change = deferred - self._forward.change
        return Course(change, max(rise, change + 2 * residual + self.summing))

    @cached_property
    def _output(self) -> Course:
        """The last norm and the loss, which keeps the gradient of its input."""
        run, rows = self.run, self.sizes.table // self.run.model.hidden_size
        chunks = -(-run.tokens // (Kernels.loss_chunk_tokens if self.on_cpu else GPU_LOSS_CHUNK_TOKENS))
        logits = -(-run.tokens // chunks) * rows
        in_fp32 = 4 * min(logits, _CPU_BLOCK) * (1 + (run.width == 2) + (logits > _CPU_BLOCK)) if self.eager else 0
        product = 2 * self.sizes.table if self.on_cpu and run.width == 2 and run.training else 0
        norm = self._norm(self.residual, False)
        working = max(self.hidden + max(in_fp32, product), self.summing)
        return Course(norm, norm + (1 + self.full) * self.residual + self.gathered + logits * run.width + working)
