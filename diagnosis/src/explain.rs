//! Says what an Xid, a CUDA error or a finding code means.

use fleet_proto::tables::{self, CUDA_ERRORS};
use serde::Serialize;

use crate::Meanings;

#[derive(Debug, Serialize)]
pub struct Explanation {
    /// `xid`, `finding`, or the CUDA API.
    pub kind: String,
    pub code: String,
    pub name: Option<String>,
    pub usual_cause: String,
    pub action: Option<String>,
    pub text: String,
}

/// Every finding code of every verb.
pub fn finding_codes(meanings: &Meanings) -> Vec<Explanation> {
    let finding = |code: &str, cause: String, action: String, text: String| Explanation {
        kind: "finding".into(),
        code: code.into(),
        name: None,
        usual_cause: cause,
        action: Some(action),
        text,
    };
    let own = crate::Code::ALL
        .iter()
        .filter(|code| code.is_found_by_tests())
        .map(|code| {
            finding(
                code.id,
                code.cause.to_string(),
                code.action.to_string(),
                code.meaning().into(),
            )
        });
    let of_logs = meanings.all().map(|it| {
        finding(
            &it.code,
            it.cause.to_string(),
            it.action.to_string(),
            format!("{} {}", it.summary, it.next_step),
        )
    });
    own.chain(of_logs).collect()
}

/// A bare number can be an Xid or an error of any API, and then all are given.
pub fn explain(meanings: &Meanings, query: &str) -> Vec<Explanation> {
    let query = query.trim().to_lowercase();
    let (words, digits) =
        query.split_at(query.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let words = words.trim_matches(|c: char| !c.is_alphanumeric());
    let number = digits.parse::<u32>().ok();
    let mut found = Vec::new();
    found.extend(
        number
            .filter(|_| words.is_empty() || words == "xid")
            .and_then(tables::xid)
            .map(|xid| Explanation {
                kind: "xid".into(),
                code: xid.code.to_string(),
                name: Some(xid.name.clone()),
                usual_cause: xid.usual_cause.clone(),
                action: Some(xid.action.clone()),
                text: xid.note.clone(),
            }),
    );
    for error in CUDA_ERRORS.iter() {
        let of_cuda = ["", "cuda", "error", "cuda error"].contains(&words)
            && (error.api.starts_with("runtime") || error.api == "driver");
        let by_number = number == Some(error.code) && (of_cuda || words == error.api);
        let message = error.message.to_lowercase();
        if by_number
            || error.name.to_lowercase() == query
            || message == query
            || (query.len() >= 12 && message.contains(&query))
        {
            let sticky = if error.sticky == "yes" {
                " Only a new process recovers from it."
            } else {
                ""
            };
            found.push(Explanation {
                kind: error.api.clone(),
                code: error.code.to_string(),
                name: Some(error.name.clone()),
                usual_cause: error.usual_cause.clone(),
                action: None,
                text: format!("\"{}\". {}{sticky}", error.message, error.note),
            });
        }
    }
    found.extend(
        finding_codes(meanings)
            .into_iter()
            .filter(|finding| finding.code.eq_ignore_ascii_case(&query)),
    );
    found
}
