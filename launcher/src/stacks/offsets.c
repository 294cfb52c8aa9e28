/* Prints a row of the tables in layout.rs, from the headers of one release of CPython.
 *
 *     cc $(python3.12-config --includes) offsets.c -o offsets && ./offsets
 */
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#else
#include <internal/pycore_pystate.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define AT(type, field) printf("%zu, ", offsetof(type, field))
#define PUBLISHED(field) AT(_Py_DebugOffsets, field)

int main(void) {
    printf("%d => [", PY_MINOR_VERSION);
#if PY_MINOR_VERSION >= 13
    PUBLISHED(runtime_state.interpreters_head), PUBLISHED(interpreter_state.threads_head);
    PUBLISHED(thread_state.next), PUBLISHED(thread_state.current_frame);
    PUBLISHED(interpreter_frame.previous), PUBLISHED(interpreter_frame.executable);
    PUBLISHED(interpreter_frame.instr_ptr), PUBLISHED(code_object.filename);
    PUBLISHED(code_object.name), PUBLISHED(code_object.firstlineno);
    PUBLISHED(code_object.linetable), PUBLISHED(code_object.co_code_adaptive);
    PUBLISHED(interpreter_frame.owner);
#elif PY_MINOR_VERSION >= 11
    AT(_PyRuntimeState, interpreters.head), AT(PyInterpreterState, threads.head);
    AT(PyThreadState, next), AT(PyThreadState, cframe);
    AT(_PyInterpreterFrame, previous), AT(_PyInterpreterFrame, f_code);
    AT(_PyInterpreterFrame, prev_instr), AT(PyCodeObject, co_filename);
    AT(PyCodeObject, co_name), AT(PyCodeObject, co_firstlineno);
    AT(PyCodeObject, co_linetable), AT(PyCodeObject, co_code_adaptive);
    AT(_PyInterpreterFrame, owner);
#else
    AT(_PyRuntimeState, interpreters.head), AT(PyInterpreterState, tstate_head);
    AT(PyThreadState, next), AT(PyThreadState, frame);
    AT(PyFrameObject, f_back), AT(PyFrameObject, f_code);
    AT(PyFrameObject, f_lasti), AT(PyCodeObject, co_filename);
    AT(PyCodeObject, co_name), AT(PyCodeObject, co_firstlineno);
#if PY_MINOR_VERSION == 10
    AT(PyCodeObject, co_linetable);
#else
    AT(PyCodeObject, co_lnotab);
#endif
    printf("0, 0, ");
#endif
    printf("],\n");
}
