fn main() -> std::process::ExitCode {
    tidepost::main()
}
