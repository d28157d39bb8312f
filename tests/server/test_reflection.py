"""The server's own descriptors, fetched by reflection, against the ones that tritonclient was built from."""

import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2

from server.folders import write_model
from server.programs import Counter

SERVICE = "inference.GRPCInferenceService"
THEIRS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]

LEFT_OUT = {"TraceSetting", "LogSettings", "CudaSharedMemoryStatus", "CudaSharedMemoryRegister"}

# The field numbers kept of the messages that are served in part.
SUBSETS = {
    "ModelConfig": {1, 2, 4, 5, 6, 11, 13, 17, 19},
    "ModelInput": {1, 2, 4, 8},
    "ModelOutput": {1, 2, 3},
    "ModelDynamicBatching": {2},
    "ModelSequenceBatching": {1},
    "ModelStatistics": {1, 2, 3, 4, 5, 6},
    "InferStatistics": {1, 2, 3, 4, 5, 6},
}

# KServe's fields in messages that Triton leaves empty.
STRING, BOOL = 9, 8
MESSAGE = 11
ADDITIONS = {
    name: {1: ("model_name", STRING, False, None, None), 2: (flag, BOOL, False, None, None)}
    for name, flag in [
        ("RepositoryModelLoadResponse", "isLoaded"),
        ("RepositoryModelUnloadResponse", "isUnloaded"),
    ]
}
# Far from any number that the protocol may come to use.
ADDITIONS["ModelMetadataResponse"] = {
    number: (name, MESSAGE, True, "inference.ModelMetadataResponse.TensorMetadata", None)
    for number, name in [(1001, "optional_inputs"), (1002, "optional_outputs")]
}


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "counter", Counter())


@pytest.fixture
def database(wire):
    return ProtoReflectionDescriptorDatabase(wire.channel)


@pytest.fixture
def ours(database):
    return descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE)


def methods(service):
    return {
        m.name: (m.input_type.full_name, m.output_type.full_name, m.client_streaming, m.server_streaming)
        for m in service.methods
    }


def fields(message):
    def describe(field):
        named_type = field.message_type or field.enum_type
        oneof = field.containing_oneof
        return (
            field.name,
            field.type,
            field.is_repeated,
            named_type and named_type.full_name,
            oneof and oneof.name,
        )

    return {field.number: describe(field) for field in message.fields}


def messages(service):
    """Every message that a call can reach, by full name."""
    found, left = {}, [kind for method in service.methods for kind in (method.input_type, method.output_type)]
    while left:
        message = left.pop()
        if message.full_name not in found:
            found[message.full_name] = message
            left += [field.message_type for field in message.fields if field.message_type]
    return found


def test_reflection_lists_and_describes_every_service(database):
    services = set(database.get_services())
    assert {SERVICE, "grpc.health.v1.Health"} <= services
    assert any(service.startswith("stepserve.v1.") for service in services)
    pool = descriptor_pool.DescriptorPool(database)
    assert all(pool.FindServiceByName(service).methods for service in services)


def test_calls_equal_tritons_but_for_cuda_memory_and_settings(ours):
    assert methods(ours) == {name: method for name, method in methods(THEIRS).items() if name not in LEFT_OUT}


def test_every_field_has_tritons_number_name_and_type(ours):
    theirs = messages(THEIRS)
    for full_name, message in messages(ours).items():
        expected = fields(theirs[full_name]) | ADDITIONS.get(message.name, {})
        kept = SUBSETS.get(message.name, expected)
        assert fields(message) == {number: expected[number] for number in kept}, full_name
        assert message.GetOptions().map_entry == theirs[full_name].GetOptions().map_entry, full_name


def test_data_types_have_tritons_numbers(ours):
    def values(service):
        return {
            value.name: value.number
            for value in service.file.pool.FindEnumTypeByName("inference.DataType").values
        }

    assert values(ours) == values(THEIRS)
