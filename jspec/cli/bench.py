"""`jspec bench`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from jspec.api.outputs import sizes_in_words
from jspec.cli import options
from jspec.cli.terminal import printable, say
from jspec.text.prompt_files import read_prompts
from jspec.tools.bench import BUILT_IN_PROMPTS, DRAFT_LENGTHS, benchmark
from jspec.tools.plot import draw_report, new_figure, save


@options.with_shared(
    (
        "logit_bias",
        "stop",
        "stop_token_ids",
        "include_stop_str_in_output",
        "skip_special_tokens",
        *options.CACHE,
    ),
    temperature=0.0,
    max_tokens=128,
    seed=0,
)
def bench(
    context: Context,
    prompts: Annotated[
        Path | None, Option(help="A prompts file; by default, a few built-in prompts.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    plot: Annotated[
        Path | None,
        Option(help="Also time fixed draft lengths, and draw a .png, .svg or .pdf file."),
    ] = None,
) -> None:
    """Run speculative and plain decoding interleaved, and report acceptance and speed."""
    sampling = options.sampling(context)
    chat = options.chat_options(context)
    chosen = BUILT_IN_PROMPTS if prompts is None else read_prompts(prompts)
    figure = plot and new_figure(plot)
    engine = options.load(context)
    params = replace(engine.requests.defaults, **sampling)
    report = benchmark(engine, chosen, params, DRAFT_LENGTHS if plot else (), chat)
    if engine.setup.suggestion:  # The report's own setup says what was loaded.
        say(engine.setup.suggestion)
    print(json.dumps(report, indent=2) if as_json else _table(report))
    if plot:
        draw_report(figure, report)
        save(figure, plot)


def _table(report: dict[str, Any]) -> str:
    rows = {
        "Prompts": report["num_prompts"],
        "Output tokens": report["num_output_tokens"],
        "Chosen": sizes_in_words(report["num_rounds_by_draft_size"]),
        "Drafts": report["num_drafts"],
        "Draft tokens": report["num_draft_tokens"],
        "Accepted tokens": report["num_accepted_tokens"],
        "Mean acceptance length": f"{report['mean_acceptance_length']:.2f}",
        "Acceptance by position": " ".join(f"{x:.2f}" for x in report["acceptance_by_position"]),
        "Speculative tokens/s": f"{report['tokens_per_second']:.1f}",
        "Plain tokens/s": f"{report['plain_tokens_per_second']:.1f}",
        "Speed-up": f"{report['speedup']:.2f}x (median prompt {report['median_speedup']:.2f}x)",
    }
    lines = (f"{name:<24}{value}" for name, value in rows.items())
    return "\n".join([printable(report["setup"]), *lines])
