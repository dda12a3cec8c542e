"""`glm-server serve`."""

from __future__ import annotations

import json
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from glm_server.access import Access
from glm_server.checkpoint.local import read_local, servable
from glm_server.cli import options
from glm_server.cli.pull import pull_remote
from glm_server.demo import DEMO_MODEL, GREETING
from glm_server.errors import Refusal
from glm_server.host.address import Address
from glm_server.host.admission import Machine
from glm_server.host.client import Client
from glm_server.host.cluster import DEFAULT_PORT, Cluster, Link, setup_of
from glm_server.host.keys import KEY_VARIABLE, MAKE_ONE, find_key
from glm_server.host.launch import Launch
from glm_server.host.ram_cache import check_room
from glm_server.host.supervisor import Deadlines, Supervisor
from glm_server.host.toolchain import link_toolkit
from glm_server.hub.names import hub_name
from glm_server.hub.source import Remote, locate
from glm_server.patching.apply import set_patched
from glm_server.patching.pins import check_pins
from glm_server.planning.budget import Workload
from glm_server.planning.sizes import parse_bytes
from glm_server.status import say

_Words = Annotated[
    list[str] | None, typer.Argument(metavar="[MODEL] [SGLANG FLAGS]", help=options.MODEL_HELP)
]


def serve(
    words: _Words = None,
    host: Annotated[str, Option(help="Beyond loopback, it needs an API key.")] = "127.0.0.1",
    port: int = 30000,
    api_key_file: options.ApiKeyFile = None,
    admin_key_file: Annotated[
        Path | None,
        Option(readable=False, help="Opens sglang's administrative routes to this key."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(help="A web origin to allow; repeatable.")
    ] = None,
    device: options.Device = "auto",
    tp: options.Tp = None,
    pp: options.Pp = None,
    context: options.Context = None,
    kv_cache_dtype: options.CacheDtype = "auto",
    mtp: options.Mtp = False,
    ram_cache: Annotated[
        str | None, Option(metavar="SIZE", help="A second cache tier in RAM, such as 256GiB.")
    ] = None,
    hosts: Annotated[
        str | None,
        Option(metavar="IP,IP", help="Spread over these hosts. The first one serves the API."),
    ] = None,
    cluster_interface: Annotated[
        str | None, Option(help="With --hosts: the only interface that internal ports open on.")
    ] = None,
    cluster_port: Annotated[
        int, Option(min=1, max=65534, help="The hosts meet on this port and the next.")
    ] = DEFAULT_PORT,
    dtype: options.Dtype = "bfloat16",
    kernels: options.Kernels = "auto",
    index_sharing: options.IndexSharing = "auto",
    chunked_prefill_size: options.PrefillChunk = Workload.prefill_chunk,
    max_running_requests: options.Requests = Workload.requests,
    start_timeout: Annotated[
        float, Option(min=1, help="Seconds that a start may make no progress.")
    ] = Deadlines.start,
    stall_timeout: Annotated[
        float, Option(min=1, help="Seconds without a finished step that count as frozen.")
    ] = Deadlines.stall,
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds that a stop leaves open requests.")
    ] = Deadlines.drain,
    force: Annotated[bool, Option("--force", help="Start even if it does not fit.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would run.")] = False,
) -> None:
    """Serve MODEL, or the built-in demo. Flags not listed here go to sglang."""
    model, sglang_flags = _split(words or [])
    source = locate(model or str(DEMO_MODEL))
    checked = servable(source.read_headers(), index_sharing)
    machine = Machine.detect(device)
    cluster = Cluster.named(hosts, cluster_interface, cluster_port)
    tier_bytes = parse_bytes(ram_cache, "--ram-cache") if ram_cache else 0
    load = options.workload(
        on_cpu=not machine.gpus,
        tp=tp,
        pp=pp,
        context=context,
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        kernels=kernels,
        prefill_chunk=chunked_prefill_size,
        requests=max_running_requests,
        mtp=mtp,
        hosts=cluster.size,
    )
    # The other hosts serve nothing but sglang's health route.
    address = Address.resolve("127.0.0.1" if cluster.rank else host, port)
    access = _access(address, api_key_file, admin_key_file, cors_origin or [])
    check_pins()

    def admitted() -> Launch:
        plan = machine.admit(checked, load, force=force)
        return Launch(
            plan, address, kernels, index_sharing, sglang_flags, cluster, tier_bytes, machine.gpus
        )

    if dry_run:
        _print_command(admitted())
        return
    address.check_free()
    if isinstance(source, Remote):
        admitted()  # before hours of download
        checked = servable(read_local(pull_remote(source)), index_sharing)
    setup = setup_of(checked, load, kernels=kernels, flags=sglang_flags, ram_cache=tier_bytes)
    memories, links = cluster.meet(setup, machine.memory(), start_timeout)
    machine = replace(machine, hosts=memories)
    launch = admitted()
    if tier_bytes:
        check_room(launch.plan, tier_bytes)

    name = Path(checked.files[0]).name if model else "the demo, a tiny model that recites"
    is_interpreted = load.on_cpu and kernels == "triton"  # one step can take minutes
    stall_timeout = max(stall_timeout, start_timeout) if is_interpreted else stall_timeout
    deadlines = Deadlines(start_timeout, stall_timeout, drain_timeout)
    raise typer.Exit(_run(launch, name, machine, access, deadlines, links))


def _run(
    launch: Launch,
    name: str,
    machine: Machine,
    access: Access,
    deadlines: Deadlines,
    links: list[Link],
) -> int:
    plan, cluster, command = launch.plan, launch.cluster, launch.command()
    say(f"Starting {name} on {machine}: --tp {plan.tp} --pp {plan.pp} --context {launch.context}")
    set_patched(True)
    if machine.gpus:
        link_toolkit()
    if cluster.rank:
        client, serving = None, f"Serving {name} for {cluster.addresses[0]}, which has the API"
    else:
        client = Client(launch.address.local_url, access.key)
        serving = f"Serving {name} at http://{launch.address}"
    supervisor = Supervisor(
        client, deadlines, launch.warm_up, serving, lambda: _announce(serving, client), links
    )
    with tempfile.TemporaryDirectory(prefix="glm-server-") as folder:
        scratch = Path(folder)
        environment = launch.environment(scratch) | access.hand_over(scratch)
        return supervisor.run(command, environment, scratch)


def _access(
    address: Address, key_file: Path | None, admin_key_file: Path | None, origins: list[str]
) -> Access:
    key = find_key(key_file, KEY_VARIABLE, "api-key")
    admin_key = find_key(admin_key_file, None, "admin-key")
    if key is None and not address.ip.is_loopback:
        cause = "other machines could reach it, and there is no API key"
        raise Refusal(f"--host {address.ip}", cause, f"{MAKE_ONE}, and give --api-key-file key")
    if key and key == admin_key:
        raise Refusal("--admin-key-file", "holds the ordinary key", MAKE_ONE)
    return Access(key, admin_key, [origin.rstrip("/") for origin in origins])


def _split(words: list[str]) -> tuple[str | None, tuple[str, ...]]:
    if words and not words[0].startswith("-"):
        model, *flags = words
        if not model.strip():
            raise Refusal("MODEL", "is empty", "name a model, or leave it out for the demo")
    else:
        model, flags = None, words
    for word in flags:
        if (flag := word.partition("=")[0]) in ("--api-key", "--admin-api-key"):
            remedy = f"use --api-key-file or --admin-key-file, or set {KEY_VARIABLE}"
            raise Refusal(flag, "would show the key to every user of this machine", remedy)
        looks_like_model = word.endswith(".gguf") or (":" in word and hub_name(word))
        if flag in ("--model", "--model-path") or (looks_like_model and not model):
            raise Refusal(word, "stands among sglang's flags", "give MODEL first, with no flag")
    return model, tuple(flags)


def _print_command(launch: Launch) -> None:
    command = launch.command()
    for name, value in launch.environment(Path(tempfile.gettempdir()) / "glm-server-XXXX").items():
        print(f"{name}={shlex.quote(value)} \\")
    print(shlex.join(command).replace(" --", " \\\n  --"))


def _announce(serving: str, client: Client | None) -> None:
    if client is None:
        say(serving)
        return
    body = json.dumps({"messages": [{"role": "user", "content": GREETING}]})
    headers = '-H "Content-Type: application/json"'
    headers += ' -H "Authorization: Bearer $KEY"' if client.key else ""
    curl = f"curl {client.url}/v1/chat/completions {headers} -d {shlex.quote(body)}"
    print(f"\n{serving}. Try:\n  {curl}\n", flush=True)
