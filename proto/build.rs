//! Compiles the contract with protox, so that building needs no protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=fleetctl");
    let files =
        ["access", "facts", "pipe", "services"].map(|name| format!("fleetctl/v1/{name}.proto"));
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_source_info(true)
        .include_imports(true)
        .open_files(files)?;
    let descriptors = std::path::Path::new(&std::env::var("OUT_DIR")?).join("descriptors");
    std::fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .btree_map(".")
        // Only a link's task has one, and a coordinator keeps a task for every card.
        .boxed(".fleetctl.v1.Stress.peer")
        .codec_path("crate::codec::Frugal")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
