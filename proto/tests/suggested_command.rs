//! A real shell reads the commands that reports suggest.

use std::process::Command;

use fleet_proto::text::{printable, suggested_command};
use proptest::prelude::*;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    #[ignore = "needs bash"]
    fn a_printed_command_gives_its_words_back(
        words in prop::collection::vec("[07a $*!;\"'`\\\\\n\t\x1b\u{9b}\u{202e}é]{0,8}", 1..4),
    ) {
        let printed = printable(&suggested_command(&words));
        prop_assert!(!printed.contains('`'), "{printed}");

        let script = format!(r"printf '%s\0' {printed}");
        let output = Command::new("bash").args(["-c", &script]).output().unwrap();
        let read_back = String::from_utf8(output.stdout).unwrap();
        prop_assert_eq!(read_back, words.join("\0") + "\0");
    }
}
