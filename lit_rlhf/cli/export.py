"""`export`: a checkpoint as a plain Hugging Face or peft folder."""

from lit_rlhf.cli.arguments import command_parser, output_path
from lit_rlhf.cli.quiet import quieten
from lit_rlhf.common import printable, require


def main(arguments: list[str]) -> None:
    parser = command_parser("export", "Write a model as a folder that transformers loads, or peft for LoRA.")
    parser.add_argument(
        "model", help="a checkpoint, a run's folder, or checkpoints/<config> for its newest run"
    )
    parser.add_argument("--output", type=output_path, required=True, help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into its base model")
    parser.add_argument("--critic", action="store_true", help="write a PPO run's value model")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code that comes with the model")
    options = parser.parse_args(arguments[1:])
    output = options.output
    require(
        not output.exists() or (output.is_dir() and not any(output.iterdir())),
        f"{output} already exists, and is not an empty folder. Remove it or name another.",
    )
    quieten()

    from lit_rlhf.models.export import export
    from lit_rlhf.models.loading.sources import Sources

    source = Sources(options.trust_remote_code).resolve(options.model)
    export(source, output.resolve(), critic=options.critic, merge=options.merge)
    print(printable(f"Wrote {source.location} to {output}."))
