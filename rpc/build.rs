//! Generates the gRPC clients and servers. Their messages are those of `fleet-proto`.

use std::path::PathBuf;

const FILES: [&str; 4] = ["access", "facts", "pipe", "services"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto/fleetctl");
    let paths = FILES.map(|name| format!("fleetctl/v1/{name}.proto"));
    let mut compiler = protox::Compiler::new(["../proto"])?;
    compiler
        .include_source_info(true)
        .include_imports(true)
        .open_files(paths)?;

    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(
        out_dir.join("descriptors"),
        compiler.encode_file_descriptor_set(),
    )?;

    tonic_prost_build::configure()
        .extern_path(".fleetctl.v1", "::fleet_proto")
        .codec_path("crate::codec::SmallBuffers")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
