"""What a real API server and its controllers make of the chart."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from chart import CHART, VARIANTS, pod_spec, render, values
from support import Failed, until

COMPONENT = "app.kubernetes.io/component"


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_object_is_created_without_a_warning(cluster, variant):
    objects = render(variant, namespace=cluster.restricted_namespace(variant))
    assert cluster.create(objects.values()).count(" created\n") == len(objects)

    def components():
        return {pod["metadata"]["labels"][COMPONENT] for pod in cluster.list(variant, "pods")}

    until(lambda: components() == {"api", "worker", "migrate"})


@pytest.mark.parametrize("name", ["Deployment/toolway-worker", "Job/toolway-migrate"])
def test_a_privileged_variant_is_refused(cluster, name):
    workload = render(namespace=cluster.restricted_namespace(name.split("-")[1]))[name]
    pod_spec(workload)["containers"][0]["securityContext"] |= {"privileged": True, "allowPrivilegeEscalation": True}
    with pytest.raises(Failed, match='would violate PodSecurity "restricted:latest": privileged'):
        cluster.create([workload])
    assert cluster.list(workload["metadata"]["namespace"], "pods") == []


def test_the_longest_name_of_a_release_fits(cluster):
    objects = render("everything", release="a" * 53, namespace=cluster.restricted_namespace("long"))
    assert cluster.create(objects.values()).count(" created\n") == len(objects)


def test_helm_migrates_before_it_installs_and_before_it_upgrades(cluster):
    namespace = cluster.restricted_namespace("helm")

    def images():
        return [pod_spec(it)["containers"][0]["image"] for it in cluster.list(namespace, "deployments")]

    def deploy(tag, images_meanwhile):
        arguments = ["--namespace", namespace, "--values", values("least"), "--set", f"image.tag={tag}"]
        with ThreadPoolExecutor() as pool:
            helm = pool.submit(cluster.helm, "upgrade", "--install", "toolway", CHART, *arguments)
            # The API server admits the pod only if its ServiceAccount exists.
            pending = [f"--selector={COMPONENT}=migrate", "--field-selector=status.phase=Pending"]
            (pod,) = until(lambda: cluster.list(namespace, "pods", *pending) or helm.done() and helm.result())
            assert pod["spec"]["containers"][0]["image"] == f"toolway:{tag}"
            assert "toolway-migrate" in [it["metadata"]["name"] for it in cluster.list(namespace, "networkpolicies")]
            assert images() == images_meanwhile
            patch = ["--subresource=status", "--patch", '{"status": {"phase": "Succeeded"}}']
            cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--namespace", namespace, *patch)
            assert "STATUS: deployed" in helm.result()

    deploy("one", [])
    deploy("two", ["toolway:one"] * 2)
    assert images() == ["toolway:two"] * 2
    cluster.helm("uninstall", "toolway", "--namespace", namespace)
    assert cluster.list(namespace, "deployments,jobs,networkpolicies,services,configmaps") == []
