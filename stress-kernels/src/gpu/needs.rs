//! What a test asks to have loaded on a card before its first round.

use fleet_proto::Test;

use super::VoteKernel;
use crate::product::Format;

/// The shared kernels that one test uses on one card.
#[derive(Default)]
pub(crate) struct Needs {
    /// The votes that make up a round.
    pub votes: Vec<VoteKernel>,
    /// Whether the votes' speed is reported, so that they must be at full length from the start.
    pub is_timed: bool,
    /// The matrix product that makes up a round, in place of votes.
    pub product: Option<ProductKind>,
    /// Whether the test uses the burner, which is the vote that draws the most power.
    pub burner: bool,
    /// Other tests whose rounds this one runs, whether or not the task has them.
    pub borrows: &'static [Test],
}

/// Who multiplies the matrices of a product.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProductKind {
    /// Our own kernel does, in fp32.
    OwnFp32,
    /// cuBLAS does, with inputs in this format.
    Cublas(Format),
}

impl Needs {
    /// The needs of a test whose round is these votes.
    pub fn votes(votes: impl IntoIterator<Item = VoteKernel>) -> Self {
        Self {
            votes: votes.into_iter().collect(),
            ..Self::default()
        }
    }

    /// The needs of a test whose round is a matrix product.
    pub fn product(kind: ProductKind) -> Self {
        Self {
            product: Some(kind),
            ..Self::default()
        }
    }

    /// The needs of a test that uses the burner.
    pub fn burner() -> Self {
        Self {
            burner: true,
            ..Self::default()
        }
    }

    /// Whether a round is a product by cuBLAS.
    pub fn is_product_by_cublas(&self) -> bool {
        matches!(self.product, Some(ProductKind::Cublas(_)))
    }
}
