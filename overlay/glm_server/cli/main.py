"""The `glm-server` command."""

from __future__ import annotations

from typing import Annotated

import typer

from glm_server.base.errors import exit_on_refusal
from glm_server.base.installation import version
from glm_server.cli.bench_kernels import bench_kernels
from glm_server.cli.bench_model import bench_model
from glm_server.cli.bench_serve import bench_serve
from glm_server.cli.check import check
from glm_server.cli.connect import connect
from glm_server.cli.doctor import doctor
from glm_server.cli.inspect import inspect
from glm_server.cli.kernels import kernels
from glm_server.cli.keys import keys
from glm_server.cli.models import models
from glm_server.cli.patch import patch
from glm_server.cli.plan import plan
from glm_server.cli.pull import pull
from glm_server.cli.selftest import SelftestCommand, selftest
from glm_server.cli.serve import serve

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(context_settings={"ignore_unknown_options": True})(serve)
app.command(cls=SelftestCommand, context_settings={"ignore_unknown_options": True})(selftest)
for command in (inspect, plan, pull, doctor, check, connect, kernels):
    app.command()(command)
app.add_typer(keys, name="keys")
app.add_typer(models, name="models")
app.add_typer(patch, name="patch")
bench = typer.Typer(help="Time the kernels, the model, or a running server.", no_args_is_help=True)
bench.command("kernels")(bench_kernels)
bench.command("model")(bench_model)
bench.command("serve", context_settings={"ignore_unknown_options": True})(bench_serve)
app.add_typer(bench, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"glm-server {version()}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version and commit."),
    ] = False,
) -> None:
    """Serve GLM-5 on your own GPUs."""


def main() -> None:
    with exit_on_refusal():
        app(prog_name="glm-server")
