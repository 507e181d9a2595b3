//! The entry point of the `tidepost` binary. The whole program is in the library, starting at
//! `lib.rs`, so that the tests can build it too.

fn main() -> std::process::ExitCode {
    tidepost::main()
}
