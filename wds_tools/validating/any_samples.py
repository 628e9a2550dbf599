"""Reading anyone's tar. Its samples hold whole members, of which those of a known kind are checked."""

import io

import xxhash

from wds_tools.format.clips import AUDIO_EXTENSIONS
from wds_tools.format.index import Sample, Stored
from wds_tools.format.members import JSON_EXTENSIONS, MAX_UNZIPPED_BYTES, member_value, read_npy_header, unzipped
from wds_tools.format.tar_reader import Member, Stream
from wds_tools.format.tensors import TensorType, read_header, tensor_type_of
from wds_tools.validating.shard import Payload, Scanner


class AnySamples(Scanner):
    def read_member(self, stream: Stream, member: Member, suffix: str, sample: Sample) -> None:
        sample.tensors[suffix] = Stored(suffix, member.offset, member.size)  # so that a broken one is known too
        digest = xxhash.xxh3_64()
        payload = Payload(stream, digest)
        tensors = self.look_inside(payload, member, suffix, sample)
        for view in stream.views(member.offset + member.size - stream.position):
            digest.update(view)
        sample.tensors[suffix] = Stored(suffix, member.offset, member.size, digest.intdigest())
        if tensors:
            self.found_tensors(sample, suffix, tensors)

    def found_tensors(self, sample: Sample, suffix: str, tensors: dict[str, Stored]) -> None:
        """The member holds these. Here it stays whole."""

    def look_inside(self, payload: Payload, member: Member, suffix: str, sample: Sample) -> dict[str, Stored]:
        """Read as much of the member as checking it takes. Returns the tensors that it holds."""
        extension = suffix.rpartition(".")[2]
        if extension == "safetensors":
            header = read_header(payload.take, member.size)
            return {
                f"{suffix}.{name}": self._stored(payload, f"{suffix}:{name}", tensor_type)
                for name, (tensor_type, _) in header.tensors.items()
            }
        if extension == "npy":
            return self._npy(payload, member, suffix)
        if member.size > MAX_UNZIPPED_BYTES:
            return {}
        if extension in ("gz", "npz", *JSON_EXTENSIONS):
            self._decode(payload.take(member.size), member, suffix)
        elif extension in AUDIO_EXTENSIONS and self.values:
            self.check_audio(member, payload.take(member.size))
        return {}

    def _stored(self, payload: Payload, name: str, tensor_type: TensorType) -> Stored:
        offset = payload.position
        return Stored(str(tensor_type), offset, tensor_type.size, self.read_tensor(payload, name, tensor_type))

    def _npy(self, payload: Payload, member: Member, suffix: str) -> dict[str, Stored]:
        header = read_npy_header(payload.take, member.size)
        if header.dtype.hasobject:
            self._warn_of_pickle(member)
        tensor_type = tensor_type_of(header.dtype, header.shape, is_fortran=header.is_fortran)
        return {suffix: self._stored(payload, suffix, tensor_type)} if tensor_type else {}

    def _decode(self, data: bytes, member: Member, suffix: str) -> None:
        """As the loader will."""
        data, name = unzipped(data, f".{suffix}")
        extension = name.rpartition(".")[2]
        if extension == "safetensors":
            read_header(io.BytesIO(data).read, len(data))
        elif member_value(data, extension) is data and extension in ("npy", "npz"):
            self._warn_of_pickle(member)

    def _warn_of_pickle(self, member: Member) -> None:
        self.fault(f"{member.name} holds pickled objects, and so stays bytes", "Save plain arrays.", warning=True)
