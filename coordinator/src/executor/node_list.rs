//! A list of nodes on its way to a reader.

use fleet_proto::Node;
use prost::Message;

/// Nodes, each kept as its protobuf bytes until it is read. Decoded, those of a large fleet would
/// take over 100 MiB for each reader.
#[derive(Default)]
pub struct NodeList(Vec<Vec<u8>>);

impl NodeList {
    pub(super) fn push(&mut self, node: &Node) {
        self.0.push(node.encode_to_vec());
    }

    /// The nodes, one at a time.
    pub fn into_nodes(self) -> impl Iterator<Item = Node> {
        // What `push` has encoded always decodes.
        let decoded = |bytes: Vec<u8>| Node::decode(bytes.as_slice()).ok();
        self.0.into_iter().filter_map(decoded)
    }
}
