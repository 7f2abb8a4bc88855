//! The examples on a machine with no card. The simulator's tests run them on cards.

#[test]
fn with_no_card_an_example_says_so() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_example-sound"))
        .env("CUDA_VISIBLE_DEVICES", "")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(output.stderr.starts_with(b"error: "));
}
