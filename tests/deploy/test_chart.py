import json
import re
import subprocess

import pytest
import redis

from chordal_shared.settings import Settings, load_settings
from support.chart import containers, helm, output_of, render
from support.kubernetes import api_server
from support.servers import ROOT, free_port, require, wait_until

SECRET_REF = [{"secretRef": {"name": "bank"}}]
PROMETHEUS = [{"namespaceSelector": {"matchLabels": {"role": "monitoring"}}}]
EXTERNAL = {
    "settings": {"namespace": "pay", "max_operations": 5_000_000, "allow": ["a", "b"], "sweep": False},
    "redis": {"external": {"host": "redis.example", "database": 2, "username": "me", "caSecret": "ca"}},
    "store": {"url": "s3://bucket/chordal"},
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "imagePullSecrets": [{"name": "registry"}],
    "podAnnotations": {"team": "payments"},
    "volumes": [{"name": "policy", "configMap": {"name": "policy"}}],
    "volumeMounts": [{"name": "policy", "mountPath": "/etc/chordal/policy"}],
    "metrics": {"enabled": True},
    "networkPolicy": {
        "flowerFrom": [{"namespaceSelector": {"matchLabels": {"role": "ingress"}}}],
        "metricsFrom": PROMETHEUS,
    },
    "workers": {
        "defaults": {"minReplicas": 1, "envFrom": SECRET_REF},
        "queues": {
            "default": None,
            "twenty-letters-long2": {
                "queue": "GPU_jobs",
                "minReplicas": 0,
                "concurrency": 2,
                "steps": ["a", "my steps.py"],
                "nodeSelector": {"gpu": "yes"},
                "volumes": [{"name": "scratch", "emptyDir": {}}],
                "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
            },
        },
    },
}
MINIMAL = {name: {"enabled": False} for name in ("keda", "flower", "networkPolicy", "disruptionBudget")} | {
    "store": {"existingClaim": "mine"}
}
SIDECAR = {
    "name": "proxy",
    "image": "proxy:1",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
PRODUCTION = {
    "labels": {"team": "payments"},
    "pods": {"priorityClassName": "high", "tolerations": [{"key": "fleet", "operator": "Exists"}]},
    "workers": {
        "queues": {
            "default": {"runtimeClassName": "gvisor", "priorityClassName": "low", "sidecars": [SIDECAR]}
        }
    },
    "redis": {"bundled": {"replicas": 3, "resources": {"limits": {"memory": "3Gi"}}}},
    "flower": {
        "replicas": 2,
        "ingress": {"host": "flower.example", "className": "nginx", "tlsSecret": "tls"},
    },
    "backup": {"url": "s3://other/chordal"},
    "metrics": {"enabled": True},
    "networkPolicy": EXTERNAL["networkPolicy"],
}
VARIANTS = {"defaults": {}, "external": EXTERNAL, "minimal": MINIMAL, "production": PRODUCTION}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_chart_passes_helm_lint(variant):
    assert "0 chart(s) failed" in output_of(helm("lint", "--strict", values=VARIANTS[variant]))


@pytest.mark.long
def test_an_api_server_accepts_the_chart_in_a_restricted_namespace(tmp_path):
    with api_server(tmp_path) as kubectl:
        output_of(kubectl("create", "namespace", "fleet"))
        output_of(kubectl("label", "namespace", "fleet", "pod-security.kubernetes.io/warn=restricted"))

        def apply(text):
            return kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f-", input=text)

        for values in VARIANTS.values():
            text = output_of(
                helm("template", "a.release-with-the-longest-name-that-helm-will-allow", values=values)
            )
            assert output_of(apply(text)).count("created (server dry run)") == text.count("\nkind: ")
        assert "runAsNonRoot" in apply(text.replace("runAsNonRoot: true", "runAsNonRoot: false")).stderr


def test_keda_scales_each_queue_on_its_load_and_the_reconciler_stays():
    chart = render(EXTERNAL)
    (scaled,) = (each["spec"] for each in chart["ScaledObject"])
    replicas = {each["metadata"]["name"]: each["spec"].get("replicas") for each in chart["Deployment"]}
    trigger = scaled["triggers"][0]["metadata"]
    assert (trigger["listName"], trigger["listLength"]) == ("chordal:pay:load:GPU_jobs", "2")
    assert (trigger["enableTLS"], trigger["unsafeSsl"], trigger["databaseIndex"]) == ("true", "false", "2")
    assert scaled["triggers"][1]["metadata"] == trigger | {"listName": "chordal:pay:overlapping:GPU_jobs"}
    modifiers = scaled["advanced"]["scalingModifiers"]
    sizes = dict(zip((each["name"] for each in scaled["triggers"]), (1003, 1000), strict=True))
    assert (eval(modifiers["formula"], sizes), modifiers["target"]) == (13, "2")
    assert scaled["minReplicaCount"] == 0
    assert replicas[scaled["scaleTargetRef"]["name"]] is None
    assert replicas["prod-chordal-reconciler"] == 1
    assert containers(chart)["worker"]["args"][2:] == [
        *("--steps", "a", "--steps", "my steps.py", "-c", "2", "-Q", "GPU_jobs")
    ]


def test_the_pods_environment_is_read_as_the_settings_that_were_meant(monkeypatch):
    for variable in containers(render(EXTERNAL))["worker"]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "p/w"))
    settings = load_settings()
    assert settings.url == (
        "rediss://me:p%2Fw@redis.example:6379/2?ssl_cert_reqs=required&ssl_ca_certs=/etc/chordal/redis/ca.crt"
    )
    assert (settings.max_operations, settings.allow, settings.sweep) == (5_000_000, ("a", "b"), False)
    assert (settings.store, settings.witness) == ("s3://bucket/chordal", "/var/lib/chordal/witness")


def test_secrets_are_references_and_reach_only_those_that_need_them():
    chart = render(EXTERNAL)
    parts = containers(chart)
    assert not chart["Secret"]
    assert {name: part.get("envFrom") for name, part in parts.items()} == {
        "worker": SECRET_REF,
        "reconciler": None,
        "flower": None,
    }
    assert [name for name, part in parts.items() if "CHORDAL_FLOWER_AUTH" in str(part)] == ["flower"]


def test_no_network_policy_lets_everybody_in():
    rules = [rule for policy in render({})["NetworkPolicy"] for rule in policy["spec"].get("ingress", [])]
    assert [(rule["ports"], len(rule["from"])) for rule in rules] == [([{"port": 6379}], 2)]


def test_the_bundled_redis_command_starts_a_durable_server_with_a_password(tmp_path):
    container, port, password = containers(render({}))["redis"], free_port(), "p $w'\"/@"
    (tmp_path / "redis-server").symlink_to(require("redis-server"))
    command = [*container["command"], *container["args"], "--bind", "127.0.0.1", "--port", str(port)]
    environment = {"PATH": f"{tmp_path}:/bin", "REDISCLI_AUTH": password}

    def config():
        try:
            client = redis.Redis.from_url(f"redis://127.0.0.1:{port}", password=password)
            return client.config_get("appendonly", "appendfsync", "maxmemory-policy", "requirepass")
        except redis.ConnectionError:
            return None

    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            assert set(wait_until(config).values()) == {"yes", "always", "noeviction", password}
        finally:
            server.kill()
    assert subprocess.run(
        command, cwd=tmp_path, env=environment | {"REDISCLI_AUTH": ""}, timeout=30
    ).returncode


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"worker": {}}, "worker"),
        ({"workers": {"queues": {"default": {"concurrency": 0}}}}, "concurrency"),
        ({"workers": {"queues": {"default": {"minReplicas": 11}}}}, "minReplicas 11 is above"),
        ({"workers": {"queues": {"Not_A_Name": {}}}}, "Not_A_Name"),
        ({"settings": {"durability": "lax"}}, "durability"),
        ({"redis": {"bundled": {"replicas": 2}}}, "replicas"),
        ({"flower": {"ingress": {"host": "flower.example"}}}, "flowerFrom"),
        ({"metrics": {"serviceMonitor": {"enabled": True}}}, "metricsFrom"),
        ({"redis": {"external": {"password": "inline"}}}, "password"),
    ],
)
def test_a_mistaken_value_is_refused_by_name(values, named):
    process = helm("template", "prod", values=values)
    assert process.returncode != 0
    assert named in process.stderr


def test_every_setting_can_be_given_but_the_secrets_and_the_charts_own():
    schema = json.loads((ROOT / "helm/values.schema.json").read_text())["properties"]["settings"]
    (pattern,) = schema["patternProperties"]
    left_out = {
        name
        for name in Settings.__struct_fields__
        if name not in schema["properties"] and not re.match(pattern, name)
    }
    assert left_out == {
        "url",
        "redis_password",
        "sentinel_password",
        "profile",
        "home",
        "store",
        "local",
        "crew",
        "witness",
        "webhook",
        "flower_auth",
        "flower_roles",
    }
    assert helm("template", "prod", values={"settings": {"max_node": 5}}).returncode != 0


def test_shared_files_reach_every_part_that_admits_runs():
    for container in containers(render(EXTERNAL)).values():
        assert EXTERNAL["volumeMounts"][0] in container["volumeMounts"]


def test_metrics_with_no_login_are_served_only_on_request_and_only_to_the_peers_named():
    assert containers(render({}))["reconciler"]["args"] == ["chordal", "reconciler"]
    chart = render(EXTERNAL)
    pods, service, policy = (
        next(each["spec"] for each in chart[kind] if each["metadata"]["name"] == "prod-chordal-reconciler")
        for kind in ("Deployment", "Service", "NetworkPolicy")
    )
    container = containers(chart)["reconciler"]
    assert container["args"][-2:] == ["--metrics-port", "9108"]
    assert container["ports"] == [{"name": service["ports"][0]["targetPort"], "containerPort": 9108}]
    assert policy["ingress"] == [{"ports": [{"port": 9108}], "from": PROMETHEUS}]
    assert {"prometheus.io/port", "team"} < set(pods["template"]["metadata"]["annotations"])


def pods_of(chart):
    jobs = [each["spec"]["jobTemplate"] for each in chart["CronJob"]]
    templates = [each["spec"]["template"] for each in chart["Deployment"] + chart["StatefulSet"] + jobs]
    return {template["spec"]["containers"][0]["name"]: template for template in templates}


def test_every_pod_is_labelled_spread_and_limited_and_a_part_s_own_values_come_first():
    chart = render(PRODUCTION)
    assert all(each["metadata"]["labels"]["team"] == "payments" for kind in chart.values() for each in kind)
    pods = pods_of(chart)
    assert set(pods) == {"worker", "reconciler", "flower", "redis", "backup"}
    for name, template in pods.items():
        pod, labels = template["spec"], template["metadata"]["labels"]
        assert pod["priorityClassName"] == ("low" if name == "worker" else "high")
        assert pod.get("runtimeClassName") == ("gvisor" if name == "worker" else None)
        assert pod["tolerations"] == PRODUCTION["pods"]["tolerations"]
        spread = pod["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"]
        assert spread | {"team": "payments"} == labels
        assert pod["containers"][0]["resources"]["limits"]["memory"]
    assert pods["worker"]["spec"]["containers"][1] == SIDECAR
    assert containers(chart)["redis"]["resources"]["limits"] == {"memory": "3Gi"}
    assert pods["redis"]["spec"]["affinity"]["podAntiAffinity"][
        "requiredDuringSchedulingIgnoredDuringExecution"
    ]


@pytest.mark.parametrize(
    ("redis_values", "url", "kind", "load"),
    [
        (
            {"bundled": {"replicas": 3}},
            "sentinel://:pw@"
            + ",".join(f"prod-chordal-redis-{n}.fleet.svc:26379" for n in range(3))
            + "/chordal/0",
            "redis-sentinel",
            "chordal:default:load:default",
        ),
        (
            {"external": {"host": "a,b,c", "sentinelMaster": "main"}},
            "sentinel://:pw@a:26379,b:26379,c:26379/main/0?ssl_cert_reqs=required",
            "redis-sentinel",
            "chordal:default:load:default",
        ),
        (
            {"external": {"host": "a,b", "port": 7000, "cluster": True}},
            "rediss://:pw@a:7000,b:7000/0?ssl_cert_reqs=required",
            "redis-cluster",
            "chordal:{default}:load:default",
        ),
    ],
)
def test_chordal_and_keda_both_follow_the_primary(monkeypatch, redis_values, url, kind, load):
    chart = render({"redis": redis_values})
    for variable in containers(chart)["worker"]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "pw"))
    assert load_settings().url == url
    trigger, _ = chart["ScaledObject"][0]["spec"]["triggers"]
    assert (trigger["type"], trigger["metadata"]["listName"]) == (kind, load)
    assert f"@{trigger['metadata']['addresses']}/" in url


@pytest.mark.parametrize("path", ["/ops/chordal", "ops/chordal/"])
def test_flower_gets_its_path_and_its_roles(path):
    roles = {"ana@example.com": "admin", "bo": "viewer"}
    chart = render(PRODUCTION | {"flower": {"roles": roles, "ingress": {"host": "a.example", "path": path}}})
    flower = containers(chart)["flower"]
    assert chart["Ingress"][0]["spec"]["rules"][0]["http"]["paths"][0]["path"] == "/ops/chordal"
    assert flower["args"][-2:] == ["--url-prefix", "ops/chordal"]
    assert {"name": "CHORDAL_FLOWER_ROLES", "value": "ana@example.com:admin,bo:viewer"} in flower["env"]
    assert helm("template", "prod", values={"flower": {"roles": {"bo": "boss"}}}).returncode != 0


def test_the_ingress_and_the_service_monitor_lead_to_their_services():
    monitor = {"enabled": True, "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
    chart = render(PRODUCTION | {"metrics": monitor})
    services = {each["metadata"]["name"]: each for each in chart["Service"]}
    (ingress,), (scraped,) = chart["Ingress"], chart["ServiceMonitor"]
    assert ingress["spec"]["tls"] == [{"hosts": ["flower.example"], "secretName": "tls"}]
    assert ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["name"] in services
    assert "flower.example" in containers(chart)["flower"]["args"]
    wanted = scraped["spec"]["selector"]["matchLabels"].items()
    assert [name for name, each in services.items() if wanted <= each["metadata"]["labels"].items()] == [
        "prod-chordal-reconciler"
    ]
    assert scraped["metadata"]["labels"]["release"] == "prometheus"


def test_every_image_is_pinned_to_a_release():
    images = [container["image"] for container in containers(render({})).values()]
    images += re.findall(r"(?:^FROM |--from=(?=\S+:))(\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    images += re.findall(r"image: (redis\S+)", (ROOT / "docker-compose.yml").read_text())
    assert [image for image in images if not re.search(r":\d+\.\d+\.\d+", image)] == []
