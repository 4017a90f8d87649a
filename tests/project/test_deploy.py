"""Compose and Kubernetes files against the real tools, and replicas behind a real proxy."""

import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from parts import PORTRAIT, ROOT
from parts.proxy import free_port, haproxy, is_open
from parts.server import cli, wait_for
from segserve.cli import make_parser
from segserve.settings import Settings, variable

pytestmark = pytest.mark.tools
KUSTOMIZATIONS = [ROOT / "deploy/base", *sorted((ROOT / "deploy/overlays").iterdir())]
JOB = ROOT / "deploy/job"
NAMES = {variable(name): name for name in Settings.model_fields}


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def arguments_of(container, index=0):
    """As the kubelet expands them."""
    words = container.get("args", ["serve"])
    return [word.replace("$(JOB_COMPLETION_INDEX)", str(index)) for word in words]


def render(folder):
    return {r["kind"]: r for r in yaml.safe_load_all(output("kustomize", "build", folder))}


def assert_fits_the_app(container, server):
    variables = {e["name"]: e.get("value", "from a secret") for e in container.get("env", [])}
    settings = Settings.model_validate({NAMES[name]: value for name, value in variables.items()})
    make_parser().parse_args(arguments_of(container))
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
    assert set(ports.values()) <= {settings.port, settings.metrics_port}
    for probe in (value["httpGet"] for key, value in container.items() if key.endswith("Probe")):
        assert ports.get(probe["port"], probe["port"]) == settings.port
        assert server.get(probe["path"]).status_code == 200


def test_compose_file_is_valid_and_fits_the_app():
    config = output("docker-compose", "--profile", "*", "config", "--format", "json", cwd=ROOT)
    services, dockerfile = json.loads(config)["services"], (ROOT / "Dockerfile").read_text()
    assert len(services) == 3
    for service in services.values():
        assert f" AS {service['build']['target']}\n" in dockerfile
        assert service["environment"].keys() <= NAMES.keys()
        assert service["ports"][0]["target"] == Settings().port
        assert any(v["target"] == "/model_store" and v["read_only"] for v in service["volumes"])


@pytest.mark.parametrize("folder", KUSTOMIZATIONS, ids=lambda path: path.name)
def test_rendered_manifests_are_valid_and_fit_the_app(server, folder):
    import kubernetes_validate

    resources = render(folder)
    assert resources.keys() >= {
        "Deployment",
        "Service",
        "HorizontalPodAutoscaler",
        "PodDisruptionBudget",
    }
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.33", strict=True)
    pod = resources["Deployment"]["spec"]["template"]
    notes, (main,) = pod["metadata"]["annotations"], pod["spec"]["containers"]
    variables = {item["name"]: item.get("value") for item in main["env"]}
    assert server.get(notes["prometheus.io/path"]).status_code == 200
    assert notes["prometheus.io/port"] == variables["SEGSERVE_METRICS_PORT"]
    assert variables["SEGSERVE_REQUIRED_MODELS"] == "all"
    stores = [mount["mountPath"] for mount in main["volumeMounts"] if mount["name"] == "models"]
    assert [variables.get("SEGSERVE_STORE")] == (stores or [None])
    for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
        assert_fits_the_app(container, server)


@pytest.mark.parametrize("device", ["cuda", "cann"])
def test_a_rollout_needs_no_spare_device(device):
    resources = render(ROOT / "deploy/overlays" / device)
    rollout = resources["Deployment"]["spec"]["strategy"]["rollingUpdate"]
    assert rollout["maxSurge"] == 0
    assert rollout["maxUnavailable"] < resources["HorizontalPodAutoscaler"]["spec"]["minReplicas"]
    (metric,) = resources["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "segserve_queue_depth"


def test_alerts_fire_when_they_should_on_metrics_that_the_server_has(server):
    output("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))
    server.segment(b"")
    names = re.findall(r"segserve_\w+", (ROOT / "deploy/prometheus/alerts.yaml").read_text())
    assert set(names) <= set(re.findall(r"^\w+", server.get("/metrics").text, re.MULTILINE))


def test_job_is_valid_and_the_service_leaves_its_pods_alone(server):
    import kubernetes_validate

    kubernetes_validate.validate(job := render(JOB)["Job"], "1.33", strict=True)
    pod, selector = (
        job["spec"]["template"],
        render(KUSTOMIZATIONS[0])["Service"]["spec"]["selector"],
    )
    assert not selector.items() <= pod["metadata"]["labels"].items()
    assert_fits_the_app(pod["spec"]["containers"][0], server)


def test_jobs_pods_cover_every_file_once_and_resume(tmp_path):
    manifest = shutil.copytree(JOB, tmp_path / "job") / "job.yaml"
    manifest.write_text(manifest.read_text().replace("completions: 8", "completions: 3"))
    (container,) = render(manifest.parent)["Job"]["spec"]["template"]["spec"]["containers"]
    (tmp_path / "data/input").mkdir(parents=True)
    shutil.copytree(PORTRAIT, tmp_path / "model_store/road")
    for name in "abcdefg":
        shutil.copy(PORTRAIT / "astronaut.jpg", tmp_path / f"data/input/{name}.jpg")

    def pod(index):
        words = arguments_of(container, index)
        cli(*(word.replace("/data/", "data/") for word in words), cwd=tmp_path)
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("data/output/*.png")}

    first, _, every = map(pod, range(3))
    assert sorted(every) == [f"{name}.png" for name in "abcdefg"] and len(first) == 3
    (tmp_path / "data/output" / (lost := min(first))).unlink()
    assert {name for name, _ in pod(0).items() - every.items()} == {lost}


def test_kserve_example_has_the_deployments_grace_period():
    from kserve import V1beta1PredictorSpec

    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    predictor, key = yaml.safe_load(example)["spec"]["predictor"], "terminationGracePeriodSeconds"
    assert predictor.keys() <= set(V1beta1PredictorSpec.attribute_map.values())
    assert (
        predictor[key] == render(KUSTOMIZATIONS[0])["Deployment"]["spec"]["template"]["spec"][key]
    )


def test_serving_runtime_fits_kserves_schema_and_the_app(server):
    import kubernetes_validate
    from kserve import V1alpha1ServingRuntimeSpec, V1alpha1SupportedModelFormat

    spec = yaml.safe_load((ROOT / "deploy/kserve/runtime.yaml").read_text())["spec"]
    assert spec.keys() <= set(V1alpha1ServingRuntimeSpec.attribute_map.values())
    assert spec["supportedModelFormats"][0].keys() <= set(
        V1alpha1SupportedModelFormat.attribute_map.values()
    )
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p"},
        "spec": {"containers": spec["containers"]},
    }
    kubernetes_validate.validate(pod, "1.33", strict=True)
    assert_fits_the_app(spec["containers"][0], server)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """A real API server on loopback, with no nodes."""
    home = tmp_path_factory.mktemp("cluster")
    data, peers, port = free_port(), free_port(), free_port()
    etcd = f"http://127.0.0.1:{data}"
    output("openssl", "genrsa", "-out", home / "key", "2048")
    (home / "tokens").write_text("secret,admin,1,system:masters\n")
    commands = [
        f"etcd --data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
        f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port} "
        "--cert-dir=certs --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--token-auth-file=tokens --service-account-key-file=key --service-account-signing-key-file=key "
        "--service-account-issuer=https://127.0.0.1 --disable-admission-plugins=ServiceAccount",
    ]
    with (home / "log").open("w") as log:
        processes = [
            subprocess.Popen(command.split(), cwd=home, stderr=log) for command in commands
        ]

    def run(*arguments, text=None):
        login = [
            f"--server=https://127.0.0.1:{port}",
            "--token=secret",
            f"--certificate-authority={home}/certs/apiserver.crt",
        ]
        command = ["kubectl", *login, f"--cache-dir={home}", "--warnings-as-errors", *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    try:
        wait_for(lambda: is_open(port) and run("get", "--raw=/readyz").returncode == 0, 120)
        yield run
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("folder", [*KUSTOMIZATIONS, JOB], ids=lambda path: path.name)
def test_real_api_server_admits_them_at_the_restricted_level(kubectl, folder):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    space, text = folder.name, output("kustomize", "build", folder)

    def apply(content):
        return kubectl("apply", "-n", space, "-f", "-", text=content)

    assert (
        apply(
            json.dumps(
                {
                    "apiVersion": "v1",
                    "kind": "Namespace",
                    "metadata": {"name": space, "labels": labels},
                }
            )
        ).returncode
        == 0
    )
    assert (done := apply(text)).returncode == 0, done.stderr
    spec = render(folder)["Job" if folder == JOB else "Deployment"]["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "as-deployed"}, "spec": spec}
    assert (done := apply(json.dumps(pod))).returncode == 0, done.stderr
    del spec["securityContext"]
    assert "violates PodSecurity" in apply(json.dumps(pod | {"metadata": {"name": "lax"}})).stderr


def test_replicas_restart_in_turn_under_load_and_no_request_fails(serve, tmp_path):
    replicas = [serve(PORTRAIT, "--drain-seconds", 2) for _ in range(2)]
    backends = [
        f"server s{r.port} 127.0.0.1:{r.port} check inter 200ms fall 1 rise 1" for r in replicas
    ]
    photo, done = (PORTRAIT / "astronaut.jpg").read_bytes(), threading.Event()

    def traffic(url):
        with httpx.Client(trust_env=False, timeout=60) as client:
            return [
                client.post(f"{url}/segment", content=photo).status_code
                for _ in iter(done.is_set, True)
            ]

    with (
        haproxy(tmp_path, "option httpchk GET /readyz", *backends) as url,
        ThreadPoolExecutor(4) as threads,
    ):
        clients = [threads.submit(traffic, url) for _ in range(4)]
        try:
            for old in replicas:
                old.stop()
                new = serve(PORTRAIT, "--drain-seconds", 2, "--port", old.port)
                wait_for(
                    lambda new=new: new.metric("segserve_requests_total", route="/segment") > 10
                )
        finally:
            done.set()
        assert {status for client in clients for status in client.result()} == {200}
