"""Prints the answers of Graphcore's getters, and goes through the backend's life."""

import json

import popdist

GETTERS = [name for name in popdist.__all__ if name.startswith(("get", "isPopdist", "isUniform"))]
answers = {name: getattr(popdist, name)() for name in GETTERS}
print(json.dumps(answers | {"fits three IPUs": popdist.checkNumIpusPerReplica(3)}))

for start in popdist.init, popdist.initializeBackend:
    assert not popdist.isBackendInitialized()
    start()
    assert popdist.isBackendInitialized()
    popdist.synchronize()
    popdist.finalizeBackend()
