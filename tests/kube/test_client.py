"""Reaching the API server as kubectl does, against local stand-ins."""

import asyncio
import base64
import json
import os

import pytest
import uvloop
from yarl import URL

from gpuslice.kube import credentials, kubeconfig
from gpuslice.kube.api import NODES, Api, ApiError
from gpuslice.kube.objects import KubeNode
from tests.builders import manifest, pod
from tests.conftest import assert_one_clear_error, in_process
from tests.kube.servers import SERVER_NAME, api_server, proxy_to, write_kubeconfig

V1, V1BETA1 = "client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"
CONTEXT = {"cluster": "x", "user": "x"}


@pytest.fixture
def server(tmp_path):
    with api_server(tmp_path) as made:
        yield made


@pytest.fixture
def use(server, tmp_path, monkeypatch):
    def write(user, **changes):
        cluster = {
            "server": f"https://127.0.0.1:{server.server_port}",
            "certificate-authority": "ca.crt",
            "tls-server-name": SERVER_NAME,
        }
        parts = {"cluster": cluster | changes, "user": user, "context": CONTEXT}
        monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "config", **parts))

    return write


@pytest.fixture
def plugin(tmp_path):
    """Writes a plugin that notes each run and then runs this script, and gives its user."""

    def write(script, version=V1, **fields):
        (path := tmp_path / "login").write_text(
            f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >>{tmp_path}/runs\n{script}\n'
        )
        path.chmod(0o755)
        return {"exec": {"apiVersion": version, "command": "./login", **fields}}

    write.runs = lambda: list(map(json.loads, (tmp_path / "runs").read_text().splitlines()))
    return write


def giving(**status):
    return f"printf %s '{json.dumps({'kind': 'ExecCredential', 'status': status})}'"


@pytest.fixture(params=["top", "doctor", "plan"])
def command(request, tmp_path):
    (tmp_path / "pod.json").write_text(json.dumps(manifest("p", 1000)))
    more = [tmp_path / "pod.json"] if request.param == "plan" else []
    return lambda: in_process(request.param, *more, "-o", "json")


def with_api(work):
    async def run():
        api = Api.connect()
        try:
            return await work(api)
        finally:
            await api.close()

    return uvloop.run(run())  # as the services do; the commands cover asyncio's own loop


def count_nodes():
    return len(with_api(lambda api: api.list(NODES, KubeNode))[0])


@pytest.mark.parametrize("kind", ["v1", "v1beta1", "certificate", "cluster info"])
def test_a_command_works_through_a_plugin_and_runs_it_once(server, use, plugin, command, kind):
    script = giving(token="good")
    if kind == "certificate":
        script = giving(clientCertificateData=server.client[0], clientKeyData=server.client[1])
    version, wants_info = V1BETA1 if kind == "v1beta1" else V1, kind == "cluster info"
    use(plugin(script, version, provideClusterInfo=wants_info))
    done = command()
    assert ("only-node" in done.stdout, done.stderr) == (True, "")
    (info,) = plugin.runs()
    assert (info["apiVersion"], info["spec"]["interactive"]) == (version, False)
    assert info["spec"].get("cluster", {}).get("tls-server-name") == (
        SERVER_NAME * wants_info or None
    )


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo Your session has expired. >&2; echo Run login. >&2; exit 255", "expired. Run login"),
        (giving(token="expired"), "log in again"),
        ("echo hello", "printed no ExecCredential"),
    ],
)
def test_a_login_that_has_expired_is_one_clear_error(use, plugin, command, script, words):
    use(plugin(script))
    assert_one_clear_error(command(), words)
    assert len(plugin.runs()) == 1


def test_a_plugin_that_is_missing_gives_its_hint(use):
    use({"exec": {"apiVersion": V1, "command": "no-such-plugin", "installHint": "Install\nit."}})
    assert_one_clear_error(in_process("top"), "no-such-plugin cannot be run", "Install it")


@pytest.mark.parametrize("why", ["turned down", "expired"])
def test_a_plugins_token_is_renewed(server, use, plugin, tmp_path, monkeypatch, why):
    monkeypatch.setattr(credentials, "_PLUGIN_REST_SECONDS", 0)
    expiry = {"expirationTimestamp": "2020-01-01T00:00:00Z"} if why == "expired" else {}
    use(plugin(giving(token="good", **expiry)))

    async def work(api):
        await api.patch("/pod", {})
        server.token = "next"
        plugin(giving(token="next"))
        await asyncio.gather(*(api.patch("/pod", {}) for _ in range(4)))

    with_api(work)
    assert len(plugin.runs()) == 2
    assert (len(server.asked) == 5) == (why == "expired")


def test_a_token_file_is_read_again_when_its_token_is_turned_down(server, use, tmp_path):
    use({"tokenFile": "token"})

    async def work(api):
        for server.token in ("old", "old", "new", "new"):
            (tmp_path / "token").write_text(f"{server.token}\n")
            await api.patch("/pod", {})

    with_api(work)
    assert [each["Authorization"][7:] for each in server.asked] == ["old"] * 3 + ["new"] * 2


def test_several_files_are_merged_and_the_first_wins(server, use, tmp_path, monkeypatch):
    use({"token": "bad"})
    (tmp_path / "other").mkdir()
    (tmp_path / "other/key").write_text(server.client[1])
    (tmp_path / "empty").touch()
    user = {
        "client-certificate-data": base64.b64encode(server.client[0].encode()).decode(),
        "client-key": "key",
    }
    first = write_kubeconfig(tmp_path / "other/config", user=user)
    names = [tmp_path / "missing", tmp_path / "empty", first, os.environ["KUBECONFIG"]]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, names)))
    assert count_nodes() == 1


def test_the_servers_name_is_checked_unless_that_is_turned_off(use):
    use({"token": "good"}, **{"tls-server-name": ""})
    with pytest.raises(ApiError, match="certificate verify failed"):
        count_nodes()
    use({"token": "good"}, **{"tls-server-name": "", "insecure-skip-tls-verify": True})
    assert count_nodes() == 1


def test_a_user_may_act_as_another(server, use):
    use({"token": "good", "as": "ann", "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["z"]}})
    count_nodes()
    (asked,) = server.asked
    assert (asked["Impersonate-User"], asked.get_all("Impersonate-Group")) == ("ann", ["a", "b"])
    assert asked["Impersonate-Extra-x%2Fy"] == "z"


@pytest.mark.parametrize("how", ["http", "socks5", "environment"])
def test_a_proxy_is_used(server, use, monkeypatch, how):
    with proxy_to(server.server_port) as proxy:
        url = f"{how.replace('environment', 'http')}://127.0.0.1:{proxy.server_address[1]}"
        monkeypatch.setenv("https_proxy", url if how == "environment" else "")
        named = {} if how == "environment" else {"proxy-url": url}
        use({"token": "good"}, server="https://behind.invalid:6443", **named)
        assert (count_nodes(), proxy.asked) == (1, ["behind.invalid"])


@pytest.mark.parametrize(
    ("host", "proxied"), [("10.1.2.3", False), ("11.1.2.3", True), ("a.corp", False)]
)
def test_no_proxy_may_name_networks(monkeypatch, host, proxied):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", ".corp, 10.0.0.0/8")
    found = kubeconfig.proxy_for(kubeconfig.Cluster(""), URL(f"https://{host}"))
    assert found == ("http://proxy.invalid:3128" if proxied else None)


def test_a_kubeconfig_outranks_the_pods_own_account(use, tmp_path, monkeypatch):
    monkeypatch.setattr(kubeconfig, "_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    (tmp_path / "token").write_text("own")
    (tmp_path / "namespace").write_text("ml")
    found = kubeconfig.current_context()
    assert (found.cluster.server, found.namespace) == ("https://[fd00::1]", "ml")
    use({"token": "good"})
    assert count_nodes() == 1


def test_top_outlasts_a_busy_server(server, use):
    use({"token": "good"})
    server.busy = 3
    assert "only-node" in in_process("top").stdout


def test_a_busy_server_is_not_asked_for_ever_nor_twice_for_an_eviction(server, use):
    use({"token": "good"})
    for work, tries in (
        (lambda api: api.patch("/p", {}), 10),
        (lambda api: api.evict(pod("p")), 1),
    ):
        server.busy = 100
        with pytest.raises(ApiError, match="429"):
            with_api(work)
        assert server.busy == 100 - tries


def test_the_schedulers_writes_are_sent_once_however_busy_the_server(server, use):
    use({"token": "good"})
    server.busy = 1

    async def bind():
        api = Api.connect(retry_writes=False)
        try:
            await api.create("/binding", {})
        finally:
            await api.close()

    with pytest.raises(ApiError, match="429"):
        asyncio.run(bind())


def test_a_wrapped_certificate_and_a_host_in_capitals(server, use, tmp_path):
    wrapped = base64.encodebytes((tmp_path / "ca.crt").read_bytes()).decode()
    authority = {"certificate-authority": "", "certificate-authority-data": wrapped}
    use({"token": "good"}, server=f"https://LOCALHOST:{server.server_port}", **authority)
    assert count_nodes() == 1


def test_a_proxys_password_is_in_no_message(server, use):
    with proxy_to(None) as proxy:
        use(
            {"token": "good"},
            **{"proxy-url": f"http://me:secret@127.0.0.1:{proxy.server_address[1]}"},
        )
        with pytest.raises(ApiError, match="403") as caught:
            count_nodes()
    assert "secret" not in str(caught.value)
