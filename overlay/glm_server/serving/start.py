"""From a model's name and the settings to a supervised engine, with the cheapest refusals first."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from glm_server.api.access import Access
from glm_server.api.key_file import MAKE_ONE
from glm_server.api.keys import KEY_VARIABLE, find_source
from glm_server.api.own_names import OwnNames
from glm_server.api.tls import check_certificate
from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.base.status import say
from glm_server.checkpoint.local import open_model, read_local, servable
from glm_server.checkpoint.stamps import Stamps
from glm_server.demo.lines import DEMO_MODEL, GREETING
from glm_server.hub.source import Remote, locate
from glm_server.machine.toolchain import link_toolkit
from glm_server.patching.apply import set_patched
from glm_server.patching.pins import check_pins
from glm_server.planning.budget import Workload
from glm_server.planning.plan import Plan, make_plan
from glm_server.serving.address import Address
from glm_server.serving.client import Client, trust
from glm_server.serving.cluster import Cluster, Link, setup_of
from glm_server.serving.dry_run import check_engine_arguments
from glm_server.serving.host_memory import check_pinned_ram, raise_memlock_limit
from glm_server.serving.launch import Launch
from glm_server.serving.memory_check import Machine
from glm_server.serving.scratch import scratch_folder
from glm_server.serving.settings import Settings
from glm_server.serving.supervisor import Supervisor


class Start:
    def __init__(self, name: str | None, sglang_flags: tuple[str, ...], settings: Settings) -> None:
        """Runs every check that needs neither a download nor the other hosts.

        With no `name`, the model is the demo.
        """
        self._is_demo, self._sglang_flags, self._settings = not name, sglang_flags, settings
        self._source = locate(name or str(DEMO_MODEL))
        self._model = servable(self._source.read_headers(), settings.index_sharing)
        self._machine = Machine.detect(settings.device)
        self._cluster = Cluster.named(
            settings.hosts, settings.cluster_interface, settings.cluster_port
        )
        self._ram_cache_bytes = settings.ram_cache_bytes
        self._workload = settings.workload(on_cpu=not self._machine.gpus, hosts=self._cluster.size)
        # The other hosts serve nothing but sglang's health route.
        host = "127.0.0.1" if self._cluster.rank else settings.host
        self._address = Address.resolve(host, settings.port)
        self._access = _access(self._address, settings)
        OwnNames(settings.host, settings.allowed_host or ())
        check_certificate(
            *(Path(it) if it else None for it in (settings.tls_cert, settings.tls_key))
        )
        check_pins()

    def checked_launch(self) -> Launch:
        plan = self._machine.plan_or_refuse(self._model, self._workload, force=self._settings.force)
        return self._within_ram(plan)

    def _within_ram(self, plan: Plan) -> Launch:
        launch = self._launch(plan)
        check_pinned_ram(plan, self._ram_cache_bytes if launch.ram_cache_tokens else 0)
        return launch

    def check_engine_arguments(self) -> None:
        """Lets sglang check its flags, without starting it.

        The plan assumes idle cards, so that a typo is found while the old server still holds them.
        """
        plan = self._machine.plan(self._model, self._workload, only_free=False)
        if not (plan.fits or self._settings.force):
            return  # `checked_launch` refuses this, with the reason
        with suppress(TransientRefusal):  # the old server holds RAM too
            self._within_ram(plan)
        if isinstance(self._source, Remote):  # sglang needs a model on disk, so the demo stands in
            small = Workload(tp=min(plan.tp, 2), mtp=plan.workload.mtp, on_cpu=plan.workload.on_cpu)
            demo = make_plan(open_model(DEMO_MODEL), plan.cards[:2], replace(small, pp=1))
            settings = Settings(kernels=self._settings.kernels)
            launch = replace(self._launch(demo), cluster=Cluster(), settings=settings)
        else:
            launch = self._launch(plan)
        set_patched(True)
        check_engine_arguments(launch, self._access)

    def _launch(self, plan: Plan) -> Launch:
        settings, gpus = self._settings, self._machine.gpus
        return Launch(plan, self._address, settings, self._sglang_flags, self._cluster, gpus)

    def run(self, pull: Callable[[Remote], Path]) -> int:
        """Returns the exit status, once the server has ended."""
        settings = self._settings
        self._address.check_free()
        if isinstance(self._source, Remote):
            self.checked_launch()  # refuse a model that does not fit before hours of download
            if self._sglang_flags:
                self.check_engine_arguments()
            self._model = servable(read_local(pull(self._source)), settings.index_sharing)
        files = Stamps(self._model.files)
        choices = {"kernels": settings.kernels, "flags": self._sglang_flags}
        setup = setup_of(self._model, self._workload, **choices, ram_cache=self._ram_cache_bytes)
        memories, links = self._cluster.meet(setup, self._machine.memory(), settings.start_timeout)
        self._machine = replace(self._machine, hosts=memories)
        launch = self.checked_launch()
        raise_memlock_limit()
        return self._supervise(launch, links, files)

    def _supervise(self, launch: Launch, links: list[Link], files: Stamps) -> int:
        settings, command, name = self._settings, launch.command(), Path(self._model.files[0]).name
        name = "the demo model" if self._is_demo else name
        split = f"{launch.plan.flags} --context {launch.context}"
        say(f"Starting {name} on {self._machine}: {split}")
        set_patched(True)
        if self._machine.gpus:
            link_toolkit()
        if any(flag.partition("=")[0] == "--log-level" for flag in self._sglang_flags):
            settings = replace(settings, verbose=True)
        if self._cluster.rank:
            first = self._cluster.addresses[0]
            client, serving = None, f"Serving {name} for {first}, which has the API"
        else:
            scheme = "https" if settings.tls_cert else "http"
            client = Client(
                self._address.local_url(scheme),
                self._access.probe.secret,
                trust(None, insecure=True),
            )
            serving = f"Serving {name} at {scheme}://{self._address}"
        example = _example(client.url, self._access.needs_key) if client else None
        supervisor = Supervisor(client, settings, launch.warm_up, serving, example, links, files)
        with scratch_folder() as scratch:
            environment = launch.environment(scratch) | self._access.hand_over(scratch)
            return supervisor.run(command, environment, scratch)


def _access(address: Address, settings: Settings) -> Access:
    found = (
        find_source(settings.api_key_file, KEY_VARIABLE, "api-key"),
        find_source(settings.extra_key_file, None, "extra-key"),
        find_source(settings.admin_key_file, None, "admin-key"),
    )
    access = Access([source for source in found if source])
    if not access.needs_key and not address.ip.is_loopback:
        cause = "other machines could reach it, and there is no API key"
        raise Refusal(f"--host {address.ip}", cause, f"{MAKE_ONE}, and give --api-key-file key")
    return access


def _example(url: str, needs_key: bool) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": GREETING}]})
    headers = '-H "Content-Type: application/json"'
    headers += ' -H "Authorization: Bearer $KEY"' * needs_key
    headers += " --insecure" * url.startswith("https")  # a certificate seldom names this address
    return f"curl {url}/v1/chat/completions {headers} -d {shlex.quote(body)}"
