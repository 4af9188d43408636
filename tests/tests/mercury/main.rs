//! Mercury's protocol: with Petasos in both roles, and against real builds of Mercury, Margo and Thallium.

mod own;
mod real;
mod service;
