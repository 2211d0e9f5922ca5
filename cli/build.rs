fn main() {
    // NCCL's logger is variadic, and stable Rust cannot define such a function.
    cc::Build::new().file("src/plugin/log.c").compile("braid_cli_log");
    println!("cargo::rerun-if-changed=src/plugin/log.c");
}
