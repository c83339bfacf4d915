//! Test data, fixtures and assertions that several test modules share.

pub mod assertions;
pub mod comparison;
pub mod data;
pub mod random_data;
pub mod reference_model;
pub mod reference_views;
pub mod storage_fixture;
pub mod views;
