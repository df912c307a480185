"""gRPC's standard reflection service, by which tools such as grpcurl learn of the others."""

from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection, reflection_pb2

from cudarpc._serving.services import GrpcExchange, ServiceRegistry


def add_reflection(services: ServiceRegistry) -> None:
    async def reflect(requests: Any, exchange: GrpcExchange) -> None:
        pool = DescriptorPool()  # the default one would show all of the program's own protos
        for service in services.services.values():
            _add_file(pool, service.file)
        servicer = reflection.aio.ReflectionServicer(list(services.services), pool)
        async for response in servicer.ServerReflectionInfo(requests, exchange):
            await exchange.write(response)

    # grpcio has only v1alpha, which is v1 under another name.
    service = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
    services.add(service, {"ServerReflectionInfo": reflect}, alias="grpc.reflection.v1.ServerReflection")


def _add_file(pool: DescriptorPool, file: FileDescriptor) -> None:
    for dependency in file.dependencies:
        _add_file(pool, dependency)
    pool.AddSerializedFile(file.serialized_pb)
