//! The codes and values of a [`Clue`] that both its writers and its readers have to know.

use crate::Clue;

impl Clue {
    /// The code of a line that is no failure, but gives a fact such as a card's address.
    pub const CONTEXT: &str = "context";
    /// The code of a signature that silences a line. No clue has it.
    pub const HARMLESS: &str = "harmless";
    /// The code of an Xid, whose number is the value [`Self::NUMBER`].
    pub const XID: &str = "xid";
    /// The code of an error from the table of CUDA errors, whose name is the value [`Self::NAME`].
    pub const CUDA_ERROR: &str = "cuda-error";

    /// The key in `values` of an Xid's number.
    pub const NUMBER: &str = "number";
    /// The key in `values` of a CUDA error's name.
    pub const NAME: &str = "name";
    /// The start of the first line of a Python traceback.
    pub const TRACEBACK_HEADER: &str = "Traceback (most";
    const EXCEPTION: &str = "traceback.exception";
    const EXCEPTION_LINE: &str = "traceback.exception_line";

    /// Whether it only gives a fact, and is no failure.
    pub fn is_context(&self) -> bool {
        self.code == Self::CONTEXT
    }

    /// Its number, if it is an Xid.
    pub fn xid(&self) -> Option<u32> {
        if self.code != Self::XID {
            return None;
        }
        self.values.get(Self::NUMBER)?.parse().ok()
    }

    /// Whether its line is the first of a Python traceback.
    pub fn opens_traceback(&self) -> bool {
        self.text.contains(Self::TRACEBACK_HEADER)
    }

    /// Records the exception that ends the traceback which this clue opens.
    pub fn set_exception(&mut self, line: u64, text: String) {
        self.values.insert(Self::EXCEPTION.into(), text);
        self.values
            .insert(Self::EXCEPTION_LINE.into(), line.to_string());
    }

    /// The line number and text of the exception that ends its traceback, if that was seen.
    pub fn exception(&self) -> Option<(u64, &str)> {
        let line = self.values.get(Self::EXCEPTION_LINE)?.parse().ok()?;
        Some((line, self.values.get(Self::EXCEPTION)?))
    }

    /// The values that its signature's named groups gave, which tell it from a repeat.
    pub fn signature_values(&self) -> impl Iterator<Item = (&String, &String)> {
        let of_traceback = [Self::EXCEPTION, Self::EXCEPTION_LINE];
        let values = self.values.iter();
        values.filter(move |(key, _)| !of_traceback.contains(&key.as_str()))
    }
}
