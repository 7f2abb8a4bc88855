//! The simulator's tests run these programs on cards.

#[test]
fn with_no_card_an_example_says_so() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_example-sound"))
        .env("CUDA_VISIBLE_DEVICES", "")
        .output();
    assert!(
        output.is_ok_and(|it| it.status.code() == Some(1) && it.stderr.starts_with(b"error: "))
    );
}
