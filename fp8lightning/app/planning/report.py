"""From a step's counts to a plan: whether it fits, an estimate of its time, and both as JSON or text."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from fp8lightning.app.errors import OUT_OF_MEMORY_ADVICE

if TYPE_CHECKING:
    from fp8lightning.app.planning.step import Step

GIB = 2**30
# The allowance beyond a run's tensors: the CUDA context with the libraries' buffers, and fragmentation.
CONTEXT_GIB, FRAGMENTATION = 2.0, 0.05

# What Llama-1B's kernels reached on an H100 SXM. The fp32 rate is the data sheet's.
_FLOPS_PER_S = {"fp8": 1365e12, "bf16": 790e12, "fp32": 67e12, "attention": 280e12}
_BYTES_PER_S = 2.4e12
_IDLE_S_PER_LAUNCH = 9e-6


def plan_of(step: "Step", memory_gib: float, link_gbps: float) -> dict[str, Any]:
    """What `--json` prints. All is for one rank and one optimizer step, but for the tokens."""
    work = step.work
    launches, moved, sent = work.launches.total(), work.moved_bytes.total(), work.sent_bytes.total()
    seconds = {kind: flops / _FLOPS_PER_S[kind] for kind, flops in work.flops.most_common()}
    seconds |= {"other": moved / _BYTES_PER_S, "idle": launches * _IDLE_S_PER_LAUNCH}
    needed_gib = max(step.peak_bytes, step.start_bytes) / GIB * (1 + FRAGMENTATION) + CONTEXT_GIB
    return {
        "parameters": step.parameters,
        "ranks": step.ranks,
        "micro_batches": step.micro_batches,
        "tokens": step.tokens,
        "fits": needed_gib <= memory_gib,
        "memory_gib": memory_gib,
        "needed_gib": needed_gib,
        "peak_gib": step.peak_bytes / GIB,
        "start_peak_gib": step.start_bytes / GIB,
        "kept_gib": step.kept_bytes / GIB,
        "host_gib": step.host_bytes / GIB,
        "launches": launches,
        "gb_outside_matmuls": moved / 1e9,
        "tflop": _scaled(work.flops, 1e12),
        "sent_gb": sent / 1e9,
        "sent_gb_by_collective": _scaled(work.sent_bytes, 1e9),
        "link_gbps": link_gbps,
        "estimate": {
            "step_ms": 1e3 * sum(seconds.values()),
            "tokens_per_s": step.tokens / sum(seconds.values()),
            "ms_by_part": {part: 1e3 * time for part, time in seconds.items()},
            "link_ms": 8 * sent / link_gbps / 1e6,
        },
        "gb_by_kernel": _scaled(work.moved_bytes, 1e9),
        "launches_by_kernel": dict(work.launches.most_common()),
    }


def _scaled(counts: Counter[str], unit: float) -> dict[str, float]:
    return {name: count / unit for name, count in counts.most_common() if count}


def as_text(plan: dict[str, Any]) -> str:
    estimate, is_shared = plan["estimate"], plan["ranks"] > 1
    peaks_at_start = plan["start_peak_gib"] > 1.01 * plan["peak_gib"]
    parts = _listed(estimate["ms_by_part"], ",.0f")
    rows = {
        "Peak memory": f"{plan['peak_gib']:.1f} GiB ({plan['kept_gib']:.1f} kept between micro-batches)",
        "Peak at the start": peaks_at_start
        and f"{plan['start_peak_gib']:.1f} GiB; model.meta_init=true builds a new model a block at a time",
        "Host memory": plan["host_gib"] and f"{plan['host_gib']:.1f} GiB offloaded",
        "Launches": f"{plan['launches']:,}",
        "Outside matmuls": f"{plan['gb_outside_matmuls']:,.1f} GB read and written",
        "TFLOP": _listed(plan["tflop"], ",.1f"),
        "Sent": is_shared and f"{plan['sent_gb']:,.1f} GB ({_listed(plan['sent_gb_by_collective'], ',.1f')})",
        "Estimated step": f"{estimate['step_ms']:,.0f} ms on an H100 ({parts})",
        "Estimated link": is_shared
        and f"{estimate['link_ms']:,.0f} ms at {plan['link_gbps']:g} Gbit/s, which may overlap the step",
        "Estimated speed": f"{estimate['tokens_per_s']:,.0f} tokens/s"
        + " on all GPUs, if the link is hidden" * is_shared
        + ", without the copies to and from the host" * bool(plan["host_gib"]),
    }
    lines = [
        f"{plan['parameters']:,} parameters on {plan['ranks']} GPU{'s' * is_shared}. "
        f"A step is {plan['tokens']:,} tokens, in {plan['micro_batches']} micro-batch"
        f"{'es' * (plan['micro_batches'] > 1)}{' on each GPU' * is_shared}.",
        f"{'Fits' if plan['fits'] else 'Does not fit'}: it needs {plan['needed_gib']:.1f} of "
        f"{plan['memory_gib']:g} GiB, with {FRAGMENTATION:.0%} for fragmentation and {CONTEXT_GIB:g} GiB for "
        "the CUDA context.",
        *([] if plan["fits"] else [OUT_OF_MEMORY_ADVICE]),
        "",
        *(f"{name:<19}{text}" for name, text in rows.items() if text),
    ]
    return "\n".join(lines)


def _listed(values: dict[str, float], style: str) -> str:
    return ", ".join(f"{name} {value:{style}}" for name, value in values.items())
