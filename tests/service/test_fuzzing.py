"""No input makes the service fail. `benchmarks.mutate` runs many more mutations."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.service.mutations import mutations


@pytest.fixture(scope="module")
def document(client):
    return client.get("/openapi.json").json()


def test_every_example_works_and_answers_as_documented(client, document):
    schema, tried = schemathesis.openapi.from_dict(document), set()
    for path, methods in document["paths"].items():
        content = methods.get("post", {}).get("requestBody", {}).get("content", {})
        for title, example in content.get("application/json", {}).get("examples", {}).items():
            response = client.post(path, json=example["value"])
            assert response.status_code == 200, (path, title, response.text)
            schema[path]["POST"].validate_response(response)
            tried.add(path)
    assert tried >= {"/autodiff", "/stitch"}


def test_generated_requests(server, document):
    @hypothesis.settings(
        max_examples=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(schemathesis.openapi.from_dict(document).include(method="POST").as_strategy())
    def check(case):
        checks = [not_a_server_error, content_type_conformance, response_schema_conformance]
        case.call_and_validate(base_url=server.url, checks=checks)

    check()


def test_mutated_models(client):
    statuses = [client.post("/autodiff", json={"fwdGraph": graph}).status_code for graph in mutations(150)]
    assert {index: status for index, status in enumerate(statuses) if status >= 500} == {}
    assert {200, 400, 422} <= set(statuses)
