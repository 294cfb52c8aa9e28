//! Walking a network, and writing each call of a layer as ONNX nodes.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::emit::Call;
use super::network::{Body, Layer, Network, Port, Wiring};
use super::nodes::{Flow, Nodes};
use crate::data::excerpt;

/// Models that are nested and shared multiply their calls, so a small file could ask for any number.
const CALLS_MAX: usize = 100_000;

pub fn translate(network: &Network) -> Result<Nodes> {
    ensure!(
        !network.inputs.is_empty(),
        "it was saved before it was built, so it has no input shape and no weights"
    );
    let mut walk = Walk {
        nodes: Nodes::new(),
        calls: 0,
    };
    let inputs = network
        .inputs
        .iter()
        .map(|(name, shape)| walk.nodes.input(name, shape));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let outputs = walk.network(network, "", &inputs)?;
    let layers: Vec<usize> = match &network.wiring {
        Some(wiring) => wiring.outputs.iter().map(|port| port.layer).collect(),
        None => vec![network.layers.len() - 1; outputs.len()],
    };
    for (output, layer) in outputs.into_iter().zip(layers) {
        walk.nodes.output(&network.layers[layer].name, output);
    }
    Ok(walk.nodes)
}

struct Walk {
    nodes: Nodes,
    calls: usize,
}

impl Walk {
    fn network(&mut self, network: &Network, scope: &str, inputs: &[Flow]) -> Result<Vec<Flow>> {
        match &network.wiring {
            Some(wiring) => self.functional(network, wiring, scope, inputs),
            None => network
                .layers
                .iter()
                .try_fold(inputs.to_vec(), |flows, layer| {
                    self.layer(layer, scope, &flows)
                }),
        }
    }

    fn functional(
        &mut self,
        network: &Network,
        wiring: &Wiring,
        scope: &str,
        inputs: &[Flow],
    ) -> Result<Vec<Flow>> {
        ensure!(
            inputs.len() == wiring.inputs.len(),
            "it is given {} inputs instead of {}",
            inputs.len(),
            wiring.inputs.len()
        );
        let mut results: HashMap<_, _> = wiring
            .inputs
            .iter()
            .zip(inputs)
            .map(|(port, &flow)| ((port.layer, 0), vec![flow]))
            .collect();
        let flows = |results: &HashMap<_, Vec<Flow>>, ports: &[Port]| -> Option<Vec<Flow>> {
            ports
                .iter()
                .map(|port| {
                    results
                        .get(&(port.layer, port.call))?
                        .get(port.output)
                        .copied()
                })
                .collect()
        };
        // Layers are listed in order of use, but a shared layer's later calls need another pass.
        loop {
            if let Some(outputs) = flows(&results, &wiring.outputs) {
                return Ok(outputs);
            }
            let done = results.len();
            for (layer, calls) in wiring.calls.iter().enumerate() {
                for (call, ports) in calls.iter().enumerate() {
                    if !results.contains_key(&(layer, call))
                        && let Some(inputs) = flows(&results, ports)
                    {
                        results.insert(
                            (layer, call),
                            self.layer(&network.layers[layer], scope, &inputs)?,
                        );
                    }
                }
            }
            if results.len() == done {
                bail!("its outputs are not connected to its inputs");
            }
        }
    }

    fn layer(&mut self, layer: &Layer, scope: &str, inputs: &[Flow]) -> Result<Vec<Flow>> {
        self.calls += 1;
        ensure!(
            self.calls <= CALLS_MAX,
            "it calls layers more than {CALLS_MAX} times"
        );
        let path = format!("{scope}{}", layer.name);
        let outputs = match &layer.body {
            Body::Nested(inner) => self.network(inner, &format!("{path}/"), inputs),
            Body::Single(kind, weights) => {
                let weights = kind.weights().0.into_iter().zip(weights).collect();
                self.nodes.enter(&path);
                Call {
                    nodes: &mut self.nodes,
                    weights,
                }
                .emit(kind, inputs)
                .map(|output| vec![output])
            }
        };
        outputs.with_context(|| format!("in layer {}", excerpt(&layer.name)))
    }
}
