"""Claims and templates on the test cluster, and the pods that use them."""

from tests.builders import container, manifest
from tests.claims.builders import spec

DRA = "/apis/resource.k8s.io/v1"
CLAIMS = f"{DRA}/namespaces/default/resourceclaims"
TEMPLATES = f"{DRA}/namespaces/default/resourceclaimtemplates"


def try_claim(kube, name, *requests, path=CLAIMS, **devices):
    asked = spec(*requests, **devices)
    body = {"metadata": {"name": name}, "spec": asked if path == CLAIMS else {"spec": asked}}
    return kube.http.post(path, json=body)


def make_claim(kube, name, *requests, path=CLAIMS):
    reply = try_claim(kube, name, *requests, path=path)
    assert reply.status_code == 201, reply.text


def claimant(name, *claims, template=None, main=None, **options):
    """Its one container uses all of its claims, and `main` may give that limits too."""
    listed = [{"name": each, "resourceClaimName": each} for each in claims]
    listed += [{"name": template, "resourceClaimTemplateName": template}] if template else []
    main = main or container()
    main["resources"]["claims"] = [{"name": each["name"]} for each in listed]
    return manifest(name, main, resourceClaims=listed, **options)


def results(kube, name):
    allocation = kube.get(f"{CLAIMS}/{name}")["status"].get("allocation")
    return allocation["devices"]["results"] if allocation else []
