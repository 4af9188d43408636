//! Hand-overs between cores: their own code, under `loom`.

mod waking;
