//! The messages of `onnx.proto`, cut down to the fields that are used. Decoding skips the others.

use prost::Message;
use prost::bytes::Bytes;

#[derive(Clone, Message)]
pub(super) struct ModelProto {
    #[prost(int64, tag = 1)]
    pub(super) ir_version: i64,
    #[prost(string, tag = 2)]
    pub(super) producer_name: String,
    #[prost(message, optional, tag = 7)]
    pub(super) graph: Option<GraphProto>,
    #[prost(message, repeated, tag = 8)]
    pub(super) opset_import: Vec<OperatorSetId>,
    #[prost(message, repeated, tag = 14)]
    pub(super) metadata: Vec<Note>,
    #[prost(message, repeated, tag = 25)]
    pub(super) functions: Vec<FunctionProto>,
}

#[derive(Clone, Message)]
pub(super) struct FunctionProto {
    #[prost(string, tag = 1)]
    pub(super) name: String,
    #[prost(string, repeated, tag = 4)]
    pub(super) input: Vec<String>,
    #[prost(string, repeated, tag = 5)]
    pub(super) output: Vec<String>,
    #[prost(message, repeated, tag = 7)]
    pub(super) node: Vec<NodeProto>,
    #[prost(message, repeated, tag = 9)]
    pub(super) opset_import: Vec<OperatorSetId>,
    #[prost(string, tag = 10)]
    pub(super) domain: String,
    /// The attributes that have a default.
    #[prost(message, repeated, tag = 11)]
    pub(super) defaults: Vec<AttributeProto>,
    #[prost(string, tag = 13)]
    pub(super) overload: String,
}

#[derive(Clone, Message)]
pub(super) struct OperatorSetId {
    #[prost(string, tag = 1)]
    pub(super) domain: String,
    #[prost(int64, tag = 2)]
    pub(super) version: i64,
}

#[derive(Clone, Message)]
pub(super) struct GraphProto {
    #[prost(message, repeated, tag = 1)]
    pub(super) node: Vec<NodeProto>,
    #[prost(string, tag = 2)]
    pub(super) name: String,
    #[prost(message, repeated, tag = 5)]
    pub(super) initializer: Vec<TensorProto>,
    #[prost(message, repeated, tag = 11)]
    pub(super) input: Vec<ValueInfo>,
    #[prost(message, repeated, tag = 12)]
    pub(super) output: Vec<ValueInfo>,
    #[prost(message, repeated, tag = 13)]
    pub(super) value_info: Vec<Annotated>,
    #[prost(bytes = "bytes", repeated, tag = 15)]
    pub(super) sparse_initializer: Vec<Bytes>,
    #[prost(message, repeated, tag = 16)]
    pub(super) metadata: Vec<Note>,
}

#[derive(Clone, Message)]
pub(super) struct NodeProto {
    #[prost(string, repeated, tag = 1)]
    pub(super) input: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    pub(super) output: Vec<String>,
    #[prost(bytes = "bytes", tag = 3)]
    pub(super) name: Bytes,
    #[prost(string, tag = 4)]
    pub(super) op_type: String,
    #[prost(message, repeated, tag = 5)]
    pub(super) attribute: Vec<AttributeProto>,
    #[prost(string, tag = 7)]
    pub(super) domain: String,
    #[prost(string, tag = 8)]
    pub(super) overload: String,
    #[prost(message, repeated, tag = 9)]
    pub(super) metadata: Vec<Note>,
}

/// An entry of `metadata_props`. As bytes, text that is not UTF-8 cannot make a file unreadable.
#[derive(Clone, Message)]
pub(super) struct Note {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) value: Bytes,
}

/// A `ValueInfoProto`, for its metadata alone.
#[derive(Clone, Message)]
pub(super) struct Annotated {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) name: Bytes,
    #[prost(message, repeated, tag = 4)]
    pub(super) metadata: Vec<Note>,
}

#[derive(Clone, Message)]
pub(super) struct AttributeProto {
    #[prost(string, tag = 1)]
    pub(super) name: String,
    #[prost(float, optional, tag = 2)]
    pub(super) float: Option<f32>,
    #[prost(int64, optional, tag = 3)]
    pub(super) int: Option<i64>,
    #[prost(bytes = "vec", optional, tag = 4)]
    pub(super) text: Option<Vec<u8>>,
    #[prost(message, optional, boxed, tag = 5)]
    pub(super) tensor: Option<Box<TensorProto>>,
    #[prost(message, optional, boxed, tag = 6)]
    pub(super) graph: Option<Box<GraphProto>>,
    #[prost(float, repeated, packed = false, tag = 7)]
    pub(super) floats: Vec<f32>,
    #[prost(int64, repeated, packed = false, tag = 8)]
    pub(super) ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = 9)]
    pub(super) texts: Vec<Bytes>,
    #[prost(int32, tag = 20)]
    pub(super) kind: i32,
    /// In a function, the attribute of the call that gives this one its value.
    #[prost(string, tag = 21)]
    pub(super) refers_to: String,
}

/// The values of [`AttributeProto::kind`].
pub(super) mod kind {
    pub(crate) const FLOAT: i32 = 1;
    pub(crate) const INT: i32 = 2;
    pub(crate) const TEXT: i32 = 3;
    pub(crate) const TENSOR: i32 = 4;
    pub(crate) const GRAPH: i32 = 5;
    pub(crate) const FLOATS: i32 = 6;
    pub(crate) const INTS: i32 = 7;
    pub(crate) const TEXTS: i32 = 8;
}

#[derive(Clone, Message)]
pub(super) struct TensorProto {
    #[prost(int64, repeated, packed = false, tag = 1)]
    pub(super) dims: Vec<i64>,
    #[prost(int32, tag = 2)]
    pub(super) data_type: i32,
    #[prost(float, repeated, tag = 4)]
    pub(super) float_data: Vec<f32>,
    #[prost(int32, repeated, tag = 5)]
    pub(super) int32_data: Vec<i32>,
    #[prost(int64, repeated, tag = 7)]
    pub(super) int64_data: Vec<i64>,
    #[prost(string, tag = 8)]
    pub(super) name: String,
    #[prost(bytes = "bytes", optional, tag = 9)]
    pub(super) raw_data: Option<Bytes>,
    #[prost(double, repeated, tag = 10)]
    pub(super) double_data: Vec<f64>,
    #[prost(bytes = "bytes", tag = 12)]
    pub(super) doc_string: Bytes,
    #[prost(message, repeated, tag = 13)]
    pub(super) external_data: Vec<Entry>,
    /// Zero unless the data lies in another file.
    #[prost(int32, tag = 14)]
    pub(super) data_location: i32,
}

#[derive(Clone, Message)]
pub(super) struct Entry {
    #[prost(string, tag = 1)]
    pub(super) key: String,
    #[prost(string, tag = 2)]
    pub(super) value: String,
}

#[derive(Clone, Message)]
pub(super) struct ValueInfo {
    #[prost(string, tag = 1)]
    pub(super) name: String,
    #[prost(message, optional, tag = 2)]
    pub(super) kind: Option<TypeProto>,
}

#[derive(Clone, Message)]
pub(super) struct TypeProto {
    #[prost(message, optional, tag = 1)]
    pub(super) tensor_type: Option<TensorType>,
}

#[derive(Clone, Message)]
pub(super) struct TensorType {
    #[prost(int32, tag = 1)]
    pub(super) elem_type: i32,
    #[prost(message, optional, tag = 2)]
    pub(super) shape: Option<Shape>,
}

#[derive(Clone, Message)]
pub(super) struct Shape {
    #[prost(message, repeated, tag = 1)]
    pub(super) dim: Vec<Dimension>,
}

#[derive(Clone, Message)]
pub(super) struct Dimension {
    #[prost(int64, optional, tag = 1)]
    pub(super) value: Option<i64>,
    #[prost(string, optional, tag = 2)]
    pub(super) symbol: Option<String>,
}
