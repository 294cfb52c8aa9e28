//! Walking a network, and writing each call of a layer as ONNX nodes.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::emit::Call;
use super::layer::Kind;
use super::network::{Body, Layer, Network, Weights};
use super::nodes::{Flow, Nodes};
use super::wiring::{Bundle, Mode, Port, Wiring};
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
        is_trainable: true,
        holds_statistics: HashMap::new(),
    };
    let inputs = network
        .inputs
        .iter()
        .map(|(name, shape)| walk.nodes.input(name, shape));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let outputs = walk.network(network, "", None, inputs.into())?.items;
    let layers: Vec<usize> = match &network.wiring {
        Some(wiring) => wiring.outputs.items.iter().map(|port| port.layer).collect(),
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
    /// Whether the present layer and every model around it are trainable.
    is_trainable: bool,
    /// For each batch norm so far, whether it is called with `training=False`.
    holds_statistics: HashMap<String, bool>,
}

type Flows = Bundle<Flow>;

impl Walk {
    fn network(
        &mut self,
        network: &Network,
        scope: &str,
        mode: Option<Mode>,
        mut inputs: Flows,
    ) -> Result<Flows> {
        if let Some(wiring) = &network.wiring {
            inputs = in_order_of(network, wiring, inputs)?.into();
        }
        if network.fits_ranks && inputs.keys.is_none() {
            for (flow, (_, shape)) in inputs.items.iter_mut().zip(&network.inputs) {
                *flow = self.fit_rank(*flow, shape);
            }
        }
        match &network.wiring {
            Some(wiring) => self.functional(network, wiring, scope, mode, &inputs.items),
            None => network
                .layers
                .iter()
                .try_fold(inputs, |flows, layer| self.layer(layer, scope, mode, flows)),
        }
    }

    /// Adds or drops a last axis of 1, as Keras does where a model is called on another rank.
    fn fit_rank(&mut self, x: Flow, shape: &[Option<usize>]) -> Flow {
        let op = match shape {
            [_, .., Some(1)] if x.rank + 1 == shape.len() => "Unsqueeze",
            [_, ..] if x.rank == shape.len() + 1 => "Squeeze",
            _ => return x,
        };
        let (x, last) = (self.nodes.arrange(x, false), self.nodes.integers(vec![-1]));
        Flow {
            rank: shape.len(),
            channels_first: false,
            ..self.nodes.map(op, x, &[last], vec![])
        }
    }

    fn functional(
        &mut self,
        network: &Network,
        wiring: &Wiring,
        scope: &str,
        mode: Option<Mode>,
        inputs: &[Flow],
    ) -> Result<Flows> {
        let mut results: HashMap<_, _> = wiring
            .inputs
            .items
            .iter()
            .zip(inputs)
            .map(|(port, &flow)| ((port.layer, 0), vec![flow]))
            .collect();
        let flows = |results: &HashMap<_, Vec<Flow>>, ports: &Bundle<Port>| {
            let flow = |port: &Port| {
                results
                    .get(&(port.layer, port.call))?
                    .get(port.output)
                    .copied()
            };
            Some(Flows {
                items: ports.items.iter().map(flow).collect::<Option<_>>()?,
                keys: ports.keys.clone(),
            })
        };
        // Layers are listed in order of use, but a shared layer's later calls need another pass.
        loop {
            if let Some(outputs) = flows(&results, &wiring.outputs) {
                return Ok(outputs);
            }
            let done = results.len();
            for (place, (layer, calls)) in network.layers.iter().zip(&wiring.calls).enumerate() {
                for (number, call) in calls.iter().enumerate() {
                    if !results.contains_key(&(place, number))
                        && let Some(mut inputs) = flows(&results, &call.inputs)
                    {
                        // An operator adds missing axes before the batch axis, and a layer after it.
                        ensure!(
                            !call.has_operands
                                || inputs.items.is_sorted_by(|a, b| a.rank == b.rank),
                            "{} has operands of different ranks: reshape one of them",
                            excerpt(&layer.name)
                        );
                        if let Some(constant) = &call.constant {
                            let joined = constant.join(&mut self.nodes, &mut inputs.items);
                            joined.with_context(|| format!("in layer {}", excerpt(&layer.name)))?;
                        }
                        let outputs = self.layer(layer, scope, call.mode.or(mode), inputs)?;
                        results.insert((place, number), outputs.items);
                    }
                }
            }
            if results.len() == done {
                bail!("its outputs are not connected to its inputs");
            }
        }
    }

    fn layer(
        &mut self,
        layer: &Layer,
        scope: &str,
        mode: Option<Mode>,
        inputs: Flows,
    ) -> Result<Flows> {
        self.calls += 1;
        ensure!(
            self.calls <= CALLS_MAX,
            "it calls layers more than {CALLS_MAX} times"
        );
        let path = format!("{scope}{}", layer.name);
        let around = self.is_trainable;
        self.is_trainable &= layer.trainable;
        let outputs = match &layer.body {
            Body::Nested(inner) => self.network(inner, &format!("{path}/"), mode, inputs),
            Body::Single(kind, weights) => {
                // To Keras, a batch norm that is not trainable is never in training.
                let is_frozen = matches!(kind, Kind::BatchNorm { .. }) && !layer.trainable;
                let mode = mode.filter(|_| !is_frozen || mode == Some(Mode::Inference));
                self.nodes.enter(
                    if weights.owner.is_empty() {
                        &path
                    } else {
                        &weights.owner
                    },
                    self.is_trainable,
                );
                self.single(kind, weights, mode, &inputs.items)
                    .map(|output| vec![output].into())
            }
        };
        self.is_trainable = around;
        outputs.with_context(|| format!("in layer {}", excerpt(&layer.name)))
    }

    fn single(
        &mut self,
        kind: &Kind,
        weights: &Weights,
        mode: Option<Mode>,
        inputs: &[Flow],
    ) -> Result<Flow> {
        let has_two_forms = match kind {
            Kind::Recurrent(layer) => layer.has_dropout(),
            _ => matches!(
                kind,
                Kind::BatchNorm { .. } | Kind::Dropout { .. } | Kind::Random
            ),
        };
        ensure!(
            mode != Some(Mode::Training) || !has_two_forms,
            "the call's argument training=True is not supported: call it without that"
        );
        let is_inference = mode == Some(Mode::Inference);
        if let Kind::BatchNorm { .. } = kind {
            let earlier = self
                .holds_statistics
                .insert(weights.owner.clone(), is_inference);
            ensure!(
                earlier != Some(!is_inference),
                "it is called both with and without training=False: choose one"
            );
        }
        Call {
            nodes: &mut self.nodes,
            weights: kind.weights().0.into_iter().zip(&*weights.values).collect(),
            is_inference,
        }
        .emit(kind, inputs)
    }
}

/// What a Functional model is given, in the order of its inputs. A dictionary goes by its keys.
fn in_order_of(network: &Network, wiring: &Wiring, given: Flows) -> Result<Vec<Flow>> {
    let Some(keys) = given.keys else {
        ensure!(
            given.items.len() == network.inputs.len(),
            "it is given {} inputs instead of {}",
            given.items.len(),
            network.inputs.len()
        );
        return Ok(given.items);
    };
    let given: HashMap<_, _> = keys.iter().zip(given.items).collect();
    let wanted = network.inputs.iter().enumerate().map(|(place, (name, _))| {
        let key = wiring
            .inputs
            .keys
            .as_ref()
            .map_or(name, |keys| &keys[place]);
        let flow = given.get(key).copied();
        flow.with_context(|| format!("it is given a dictionary without {}", excerpt(key)))
    });
    wanted.collect()
}
