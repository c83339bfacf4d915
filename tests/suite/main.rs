//! Integration tests of the real programs and of the storage contract. Run them with `tests/run`.

/// Generates the tests `<name>::embedded` and `<name>::mongodb` for each `fn <name>(Topology)`.
macro_rules! on_both_stores {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn embedded() {
                super::$test(tidemill_tests::Topology::Embedded);
            }

            #[test]
            fn mongodb() {
                super::$test(tidemill_tests::Topology::SharedMongod);
            }
        }
    )+};
}

mod admin;
mod api;
mod backup;
mod broker;
mod claims;
mod clocks;
mod commands;
mod damage;
mod debugging;
mod delivery;
mod demo;
mod deploy;
mod edge;
mod faults;
mod formats;
mod full_disk;
mod gateway;
mod import_export;
mod limits;
mod manual;
mod mutations;
mod ordering;
mod public_names;
mod pytest;
mod queries;
mod rejects;
mod replay;
mod security;
mod server;
mod settings;
mod storage;
mod support;
mod views;
