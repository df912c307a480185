cimport cython

from cudarpc.remat._graph.residence cimport Residence
from cudarpc.remat._graph.values cimport OpCall, Value
from cudarpc.remat._operators.engine cimport RematEngine
from cudarpc.remat._operators.kernel cimport Kernel
from cudarpc.remat._tapes.instructions cimport Instruction, Operand
from cudarpc.remat._tapes.registers cimport Registers, has_results
from cudarpc.remat._tapes.saved cimport Saved
from cudarpc.remat._tapes.tape cimport OperatorTape, Tape

cdef object _Tensor, _version_of, _reference_to, _backward_id
cdef object _COPY, _SCALAR, _SHAPE, _UNPACK, _END


cdef class Playback(OperatorTape):
    cdef readonly Registers _registers
    cdef readonly object _next
    cdef object _schedule, _conditions, _events, _event, _stream, _bare, _sharing, _spare_guard
    cdef set _functions, _escaping, _evicted
    cdef list _saves
    cdef dict _operators, _wholes
    cdef Py_ssize_t _other_calls, _unpacks, _checked_slots, _checked_saves, _allowance

    cpdef bint follows(self, function)
    cpdef bint is_plain_here(self)

    @cython.locals(engine=RematEngine, residence=Residence)
    cdef bint _advance(self, kind)

    @cython.locals(engine=RematEngine, instruction=Instruction, arguments=list)
    cpdef dispatch(self, func, types, args, kwargs)

    @cython.locals(template=list, inputs=list, layouts=list, handles=list, operand=Operand, kernel=Kernel, index=Py_ssize_t)
    cdef _play(self, Instruction instruction, list arguments, tuple names)

    cdef bint _is_slot(self, tensor, Operand operand)
    cdef _handle_for(self, Operand operand, tensor)

    @cython.locals(engine=RematEngine, operand=Operand)
    cdef bint _unwrap(self, list arguments, list handles)

    @cython.locals(registers=Registers, tensors=list, position=Py_ssize_t)
    cdef _run(self, Instruction instruction, Kernel kernel, list inputs, list arguments)

    @cython.locals(registers=Registers, saved=Saved)
    cpdef Saved _save(self, tensor, Py_ssize_t number)

    @cython.locals(engine=RematEngine, unpacks=list)
    cpdef unpack(self, Saved saved)

    cdef _plain_form(self, Saved saved)


@cython.locals(taken=list)
cdef bint _has_alias(list results, list arguments)
