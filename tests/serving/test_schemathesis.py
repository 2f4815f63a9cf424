import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.samples import publish_arrays
from tests.search.models import register_model
from tests.serving.server import start_server

CHECKS = [not_a_server_error, response_schema_conformance]


@pytest.mark.parametrize("kind", ["images", "ready features"])
def test_no_generated_request_gets_a_server_error(kind, shapes):
    dataset = shapes if kind == "images" else publish_arrays("fuzzed")
    with start_server(register_model(dataset, f"fuzzed-{kind[0]}").name) as server:
        schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        operations = [result.ok() for result in schema.get_all_operations()]
        assert len(operations) == 11
        for operation in operations:
            has_input = operation.body or operation.query
            for mode in GenerationMode if has_input else [GenerationMode.POSITIVE]:

                @settings(max_examples=15, suppress_health_check=list(HealthCheck))
                @given(operation.as_strategy(generation_mode=mode))
                def send_request(case):
                    case.call_and_validate(checks=CHECKS)

                send_request()
