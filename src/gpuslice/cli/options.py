"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuslice.cli.output import Format

ClusterFiles = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="A cluster file, nvidia-smi dump or kubectl dump; may be repeated. "
        "Default: the kubeconfig's cluster, or else this machine.",
    ),
]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print it.")]
Dialects = Annotated[
    str,
    typer.Option(
        metavar="LIST",
        help="The other systems whose pods are served: all, none, or some of nvidia, hami, kai, "
        "tencent and aliyun.",
    ),
]
NamespaceDialects = Annotated[
    list[str] | None,
    typer.Option(metavar="NAMESPACE=LIST", help="The same for one namespace; may be repeated."),
]
AliyunUnit = Annotated[Literal["GiB", "MiB"], typer.Option(help="What aliyun.com/gpu-mem counts.")]
