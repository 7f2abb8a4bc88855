//! Compiles the contract with protox, so that building needs no protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=fleetctl");
    let files = ["facts", "pipe", "services"].map(|name| format!("fleetctl/v1/{name}.proto"));
    tonic_prost_build::configure().btree_map(".").compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
