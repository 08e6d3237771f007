"""`easyr1 upload`: publish checkpoints to a Hugging Face repository."""

import argparse
from functools import partial

from easyr1.cli.merge import add_option, run_command


def main(argv: list[str]) -> int:
    return run_command(_upload, _parser().parse_args(argv))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="easyr1 upload",
        description="Publish checkpoints to <environment>/<model>/<method>/<checkpoint>/, with merged weights in hf/.",
    )
    add = partial(add_option, parser)
    add("--local_dir", required=True, nargs="+", metavar="DIR", help="checkpoints, or a run folder for all of its own")
    add("--repo_id", required=True, metavar="REPO", help="owner/name; created if it does not exist")
    add("--environment", required=True, metavar="NAME", help="the task or dataset, such as geo3k")
    add("--model", required=True, metavar="NAME", help="such as Qwen2.5-VL-7B")
    add("--method", required=True, metavar="NAME", help="such as grpo")
    add("--content", choices=["model", "full"], default="model", help="full adds all that a resume reads")
    add("--public", action="store_true", help="let the repository be public")
    add("--overwrite", action="store_true", help="replace checkpoints that are already there")
    add("--dry_run", action="store_true", help="list what would be sent, and contact nobody")
    add("--dtype", choices=["fp32", "bf16", "fp16"], help="as for merge")
    add("--base_model", metavar="MODEL", help="as for merge")
    add("--lora_alpha", type=float, metavar="N", help="as for merge")
    add("--trust_remote_code", action="store_true", help="as for merge")
    return parser


def _upload(options: argparse.Namespace) -> None:
    # Imported here, so that --help is quick and needs no library.
    from easyr1.checkpoint.export import export, files_of_export
    from easyr1.checkpoint.upload import Repository, plan_uploads, publish, require_repo_id

    require_repo_id(options.repo_id)
    uploads = plan_uploads(
        options.local_dir, options.environment, options.model, options.method, options.content == "full"
    )
    if options.dry_run:
        print(f"Would upload to {options.repo_id} ({'public' if options.public else 'private'}):")
        for upload in uploads:
            print(f"  {upload.prefix}/hf/  the weights, merged from {upload.actor}")
            for name in files_of_export(upload.actor, options.base_model):
                print(f"  {upload.prefix}/hf/{name}")
            for name, path in upload.training_files.items():
                print(f"  {name}  {path.stat().st_size / 1e6:,.1f} MB")
        print("  README.md  with its contents table brought up to date")
        return
    repository = Repository(options.repo_id, options.public)
    settings = {name: getattr(options, name) for name in ("dtype", "base_model", "lora_alpha", "trust_remote_code")}
    for upload in uploads:
        if publish(upload, repository, partial(export, **settings), options.overwrite):
            print(f"Uploaded {upload.prefix}/ to {repository.id}")
        else:
            print(f"Skipped {upload.prefix}/: {repository.id} has it already. --overwrite replaces it.")
