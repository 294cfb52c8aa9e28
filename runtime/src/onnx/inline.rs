//! Turns a file's local functions and the branches of its `If`s into one list of nodes.
//!
//! A call gives way to its function's nodes. The nodes of a branch go right before their `If`, and
//! carry the branch's number. So whatever looks for weights or patterns sees them like any others.

use super::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, kind};
use super::{BRANCHES, MAIN_BRANCH};
use crate::error::{Result, ensure, invalid};
use prost::Message;
use std::collections::{HashMap, HashSet};

/// Functions may call themselves, or multiply their calls, so a small file could ask for anything.
const MOST_DEPTH: usize = 24;
const MOST_ADDED_NODES: usize = 1 << 18;
const MOST_ADDED_BYTES: usize = 1 << 30;

/// Flattens `graph`, and returns the branch that each of its nodes is in.
pub(super) fn flatten(graph: &mut GraphProto, functions: &[FunctionProto]) -> Result<Vec<usize>> {
    let ports = graph.input.iter().map(|port| &port.name);
    let stored = graph.initializer.iter().map(|own| &own.name);
    let made = graph.node.iter().flat_map(|node| &node.output);
    let by_key = functions
        .iter()
        .map(|it| ([&*it.domain, &*it.name, &*it.overload], it));
    let mut flat = Flat {
        functions: by_key.collect(),
        taken: ports.chain(stored).chain(made).cloned().collect(),
        ..Flat::default()
    };
    flat.add_all(&std::mem::take(&mut graph.node), &mut Scope::default())?;
    graph.node = flat.nodes;
    graph.initializer.extend(flat.initializers);
    Ok(flat.branches)
}

#[derive(Default)]
struct Flat<'a> {
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
    taken: HashSet<String>,
    nodes: Vec<NodeProto>,
    branches: Vec<usize>,
    initializers: Vec<TensorProto>,
    last_branch: usize,
    added_nodes: usize,
    added_bytes: usize,
}

/// Where a list of nodes stands. The default is the main graph.
#[derive(Clone, Default)]
struct Scope {
    /// The final name of each tensor, where it has another here.
    names: HashMap<String, String>,
    /// Those of the call that the nodes are in, and then the function's defaults.
    attributes: Vec<AttributeProto>,
    branch: usize,
    depth: usize,
}

impl Scope {
    fn name(&self, local: &String) -> String {
        self.names.get(local).unwrap_or(local).clone()
    }

    /// An attribute with its value. One that refers to none of the call's is left out.
    fn attribute(&self, own: &AttributeProto) -> Option<AttributeProto> {
        if own.refers_to.is_empty() {
            return Some(own.clone());
        }
        let given = self.attributes.iter().find(|it| it.name == own.refers_to)?;
        Some(AttributeProto {
            name: own.name.clone(),
            ..given.clone()
        })
    }
}

impl Flat<'_> {
    /// Gives a tensor of an inner scope a name that no other has.
    fn define(&mut self, local: &str, scope: &mut Scope) -> String {
        let mut name = local.to_owned();
        if scope.depth > 0 && !local.is_empty() {
            while !self.taken.insert(name.clone()) {
                name = format!("{name}_{}", self.taken.len());
            }
            scope.names.insert(local.to_owned(), name.clone());
        }
        name
    }

    fn push(&mut self, node: NodeProto, branch: usize) {
        self.nodes.push(node);
        self.branches.push(branch);
    }

    fn add_all(&mut self, nodes: &[NodeProto], scope: &mut Scope) -> Result<()> {
        ensure!(
            scope.depth <= MOST_DEPTH,
            "its functions and branches are nested more than {MOST_DEPTH} deep"
        );
        for own in nodes {
            let input = Vec::from_iter(own.input.iter().map(|name| scope.name(name)));
            let node = NodeProto {
                input,
                attribute: own
                    .attribute
                    .iter()
                    .filter_map(|it| scope.attribute(it))
                    .collect(),
                output: own
                    .output
                    .iter()
                    .map(|name| self.define(name, scope))
                    .collect(),
                ..own.clone()
            };
            if scope.depth > 0 {
                self.added_nodes += 1;
                self.added_bytes += node.encoded_len();
                ensure!(
                    self.added_nodes <= MOST_ADDED_NODES && self.added_bytes <= MOST_ADDED_BYTES,
                    "its functions and branches come to more than {MOST_ADDED_NODES} nodes or 1 GiB"
                );
            }
            match self
                .functions
                .get(&[&*own.domain, &*own.op_type, &*own.overload])
                .copied()
            {
                Some(function) => self.call(function, node, scope)?,
                None if node.op_type == "If" => self.choice(node, scope)?,
                None => self.push(node, scope.branch),
            }
        }
        Ok(())
    }

    fn call(&mut self, function: &FunctionProto, call: NodeProto, outer: &Scope) -> Result<()> {
        ensure!(
            call.input.len() <= function.input.len() && call.output.len() <= function.output.len(),
            "a call of the function `{}` has too many inputs or outputs",
            function.name
        );
        let given = call
            .input
            .into_iter()
            .chain(std::iter::repeat(String::new()));
        let mut scope = Scope {
            names: function.input.iter().cloned().zip(given).collect(),
            attributes: [call.attribute, function.defaults.clone()].concat(),
            branch: outer.branch,
            depth: outer.depth + 1,
        };
        self.add_all(&function.node, &mut scope)?;
        let results = function.output.iter().zip(call.output);
        for (result, name) in results.filter(|(_, name)| !name.is_empty()) {
            let copy = NodeProto {
                op_type: "Identity".into(),
                input: vec![scope.name(result)],
                output: vec![name],
                ..NodeProto::default()
            };
            self.push(copy, outer.branch);
        }
        Ok(())
    }

    /// The `If` that is left reads its condition, and then the results of one branch after the other.
    fn choice(&mut self, mut node: NodeProto, outer: &Scope) -> Result<()> {
        node.input.resize(1, String::new());
        let attributes = std::mem::take(&mut node.attribute);
        for name in BRANCHES {
            let graph = attributes.iter().find(|it| it.name == name);
            let graph = graph.and_then(|it| it.graph.as_ref());
            let graph = graph.filter(|graph| graph.output.len() == node.output.len());
            let graph =
                graph.ok_or_else(|| invalid!("an If has no `{name}` that gives its outputs"))?;
            self.last_branch += 1;
            let mut scope = Scope {
                branch: MAIN_BRANCH + self.last_branch,
                depth: outer.depth + 1,
                ..outer.clone()
            };
            for own in &graph.initializer {
                let name = self.define(&own.name, &mut scope);
                self.initializers.push(TensorProto {
                    name,
                    ..own.clone()
                });
            }
            self.add_all(&graph.node, &mut scope)?;
            node.input
                .extend(graph.output.iter().map(|port| scope.name(&port.name)));
            node.attribute.push(AttributeProto {
                name: name.into(),
                kind: kind::INT,
                int: Some(scope.branch as i64),
                ..AttributeProto::default()
            });
        }
        self.push(node, outer.branch);
        Ok(())
    }
}
