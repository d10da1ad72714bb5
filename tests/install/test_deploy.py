"""The systemd unit and the Kubernetes manifests, by their own validators."""

import asyncio
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import yaml

from benchmarks.rig import server
from carpool.workflows.running.config import load_settings
from tests.chaos.brokers import HOST, free_ports
from tests.rigs.cluster import eventually
from tests.transport.clusters.secured import certificate

DEPLOY = Path(__file__).parents[2] / "deploy"
MANIFESTS = DEPLOY / "kubernetes"


def need(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"{missing[0]} is not installed")


def test_systemd_accepts_the_unit(tmp_path):
    need("systemd-analyze", "kill")
    unit = (DEPLOY / "carpool.service").read_text()
    (copy := tmp_path / "carpool.service").write_text(unit.replace("/opt/carpool", sys.prefix))
    ran = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)

    assert (ran.returncode, [line for line in ran.stderr.splitlines() if "carpool" in line]) == (
        0,
        [],
    )


def test_the_pods_fit_their_settings(tmp_path):
    found = [each for file in MANIFESTS.iterdir() for each in yaml.safe_load_all(file.read_text())]
    named = {(each["kind"], each["metadata"]["name"]): each for each in found}
    (file := tmp_path / "carpool.toml").write_text(named["ConfigMap", "carpool"]["data"][file.name])
    settings = load_settings(file)
    secrets = {
        "worker": [settings.routes["openai"].api_key_file, settings.gateway.admin_key_file],
        "gateway": [settings.tenants["default"].api_key_file, settings.gateway.admin_key_file],
    }
    for role, files in secrets.items():
        pod = named["Deployment", f"carpool-{role}"]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        mounted = {each["mountPath"] for each in container["volumeMounts"]}

        assert {str(each.parent) for each in files} <= mounted
        assert pod["terminationGracePeriodSeconds"] >= settings.grace_s + 20
        assert (
            int(container["resources"]["limits"]["memory"][:-2]) > getattr(settings, role).memory_mb
        )


@pytest.mark.real
async def test_kubernetes_accepts_the_manifests(tmp_path):
    """An API server alone, with no node. It also applies the `restricted` standard for pods."""
    need("etcd", "kube-apiserver", "kubectl")
    clients, peers, api = free_ports(3)
    etcd, peer, key = f"http://{HOST}:{clients}", f"http://{HOST}:{peers}", tmp_path / "key.pem"
    certificate(key)
    (tmp_path / "tokens").write_text("made-up,admin,1,system:masters\n")
    store = (
        *("etcd", "--data-dir", tmp_path / "etcd", f"--initial-cluster=default={peer}"),
        *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
    )
    api_server = (
        *("kube-apiserver", f"--etcd-servers={etcd}", f"--secure-port={api}"),
        *(
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
        ),
        *(f"--tls-cert-file={key}", f"--tls-private-key-file={key}", f"--cert-dir={tmp_path}"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=test", f"--token-auth-file={tmp_path / 'tokens'}"),
    )

    def kubectl(*args):
        login = (
            f"--server=https://{HOST}:{api}",
            "--token=made-up",
            f"--certificate-authority={key}",
        )
        own = "--kubeconfig=/dev/null", f"--cache-dir={tmp_path / 'cache'}"
        command = ["kubectl", *login, *own, *args]
        return asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    async def restricted():
        label = "pod-security.kubernetes.io/warn=restricted"
        return not (await kubectl("label", "namespace", "default", label)).returncode

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(server(tmp_path / "etcd.log", clients, *store))
        await stack.enter_async_context(server(tmp_path / "api.log", api, *api_server))
        await eventually(restricted)
        strictly = "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f"
        ran = await kubectl(*strictly, MANIFESTS)
        (slip := tmp_path / "slip.yaml").write_text(
            (MANIFESTS / "worker.yaml").read_text().replace("livenessProbe", "livelinessProbe")
        )
        assert "livelinessProbe" in (await kubectl(*strictly, slip)).stderr

    assert (ran.returncode, ran.stdout.count("created")) == (0, 6), ran.stderr
