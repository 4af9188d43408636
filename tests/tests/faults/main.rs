//! Faults, overload and bad input, with real processes.
//!
//! `PETASOS_TEST_LISTEN=ADDRESS cargo test -p petasos-tests --test faults other:: -- --ignored` runs
//! the cases on one more transport.
//!
//! `PETASOS_TEST_CORES=3` gives each engine three cores.
//!
//! The soak takes `PETASOS_SOAK_SECONDS`, `_SEED`, `_PAUSE_MS` and `_TIMEOUT_MS`.

mod admission;
mod boundaries;
mod chaos;
mod crowds;
mod kills;
mod memory;
mod shortages;
mod stage;
mod stops;
mod strangers;
mod wire;

/// Makes a test of each case, with this attribute, at the address that the module's `listen` gives.
macro_rules! cases {
    ($(#[$attribute:meta])?) => {};
    ($(#[$attribute:meta])? $module:ident::$case:ident $($more:ident::$cases:ident)*) => {
        #[test]
        $(#[$attribute])?
        fn $case() {
            crate::stage::Stage::new(listen()).run(crate::$module::$case);
        }
        cases! { $(#[$attribute])? $($more::$cases)* }
    };
}

/// The cases that every transport has, and in which every process keeps running.
macro_rules! common_cases {
    ($(#[$attribute:meta])?) => {
        cases! {
            $(#[$attribute])?
            crowds::flooding_clients_cost_bounded_memory_and_a_newcomer_is_served
            crowds::hundred_thousand_races_of_reply_cancel_and_drop_leak_nothing
            crowds::owner_spinning_on_its_own_lock_does_not_starve_another_process
            crowds::ten_thousand_long_replies_that_nobody_takes_leak_nothing
            kills::forked_copy_cannot_use_or_harm_the_engine
            kills::shutdown_from_a_handler_under_load_drains_and_ends
            memory::memory_mapped_again_at_the_same_address_shows_its_new_bytes
            memory::transfer_past_two_gibibytes_is_exact
            shortages::client_without_descriptors_is_told_so_and_connects_later
        }
    };
}

/// The cases that stop or kill a peer.
macro_rules! cases_with_victims {
    ($(#[$attribute:meta])?) => {
        cases! {
            $(#[$attribute])?
            kills::killed_server_fails_each_call_once
            kills::killed_server_restarts_at_its_address_and_refuses_old_handles
            kills::server_gets_its_buffers_back_from_killed_clients
            kills::ten_thousand_queued_transfers_end_with_their_peer
            stops::deadlines_fire_while_the_server_is_stopped
            stops::late_push_cannot_change_a_reclaimed_buffer
            stops::late_push_cannot_change_borrowed_memory_after_its_scope
        }
    };
}

mod tcp {
    fn listen() -> String {
        "tcp://".into()
    }

    common_cases! {}
    cases_with_victims! {}
    cases! {
        shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
        shortages::server_without_memory_refuses_pools_and_long_calls_until_it_has_some
    }
    cases! {
        #[ignore = "needs IPv6 on loopback"]
        memory::ipv6_address_works_through_text_and_back
    }
    cases! {
        #[ignore = "needs network namespaces and nftables"]
        boundaries::service_resumes_when_a_partition_heals
    }
}

mod shm {
    fn listen() -> String {
        "shm://".into()
    }

    common_cases! {}
    cases_with_victims! {}
    cases! {
        crowds::sixty_four_processes_connect_all_to_all_at_once
        memory::bulk_falls_back_when_the_peer_is_not_dumpable
        shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
        shortages::server_without_memory_refuses_pools_and_long_calls_until_it_has_some
        shortages::server_with_one_descriptor_left_lets_a_newcomer_wait
    }
}

mod udp {
    fn listen() -> String {
        "udp://".into()
    }

    common_cases! {}
    cases_with_victims! {}
    cases! {
        #[ignore = "needs IPv6 on loopback"]
        memory::ipv6_address_works_through_text_and_back
    }
    cases! {
        #[ignore = "needs network namespaces and nftables"]
        boundaries::service_resumes_when_a_partition_heals
    }
}

mod gni_tcp {
    fn listen() -> String {
        "gni+tcp://".into()
    }

    common_cases! {}
    cases_with_victims! {}
    cases! {
        #[ignore = "needs IPv6 on loopback"]
        memory::ipv6_address_works_through_text_and_back
    }
}

mod gni_shm {
    fn listen() -> String {
        "gni+shm://".into()
    }

    common_cases! {}
    cases_with_victims! {}
    cases! {
        memory::bulk_falls_back_when_the_peer_is_not_dumpable
    }
}

mod ofi_tcp {
    fn listen() -> String {
        "ofi+tcp://".into()
    }

    common_cases! { #[ignore = "needs libfabric"] }
    cases_with_victims! { #[ignore = "needs libfabric"] }
    cases! {
        #[ignore = "needs libfabric"]
        shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
    }
    cases! {
        #[ignore = "needs libfabric and IPv6 on loopback"]
        memory::ipv6_address_works_through_text_and_back
    }
    cases! {
        #[ignore = "needs libfabric, network namespaces and nftables"]
        boundaries::service_resumes_when_a_partition_heals
    }
}

mod ofi_tcp_msg {
    fn listen() -> String {
        "ofi+tcp+msg://".into()
    }

    common_cases! { #[ignore = "needs libfabric"] }
    cases_with_victims! { #[ignore = "needs libfabric"] }
    cases! {
        #[ignore = "needs libfabric"]
        shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
    }
    cases! {
        #[ignore = "needs libfabric and IPv6 on loopback"]
        memory::ipv6_address_works_through_text_and_back
    }
    cases! {
        #[ignore = "needs libfabric, network namespaces and nftables"]
        boundaries::service_resumes_when_a_partition_heals
    }
}

mod ofi_shm {
    fn listen() -> String {
        "ofi+shm://".into()
    }

    common_cases! { #[ignore = "needs libfabric"] }
    cases! {
        #[ignore = "needs libfabric"]
        memory::bulk_falls_back_when_the_peer_is_not_dumpable
    }
}

mod ofi_shm_on_libfabric_2 {
    fn listen() -> String {
        let is_old = petasos::fabric_report().unwrap().version.starts_with("1.");
        assert!(!is_old, "libfabric 1.x waits for ever for a lock that the victim holds");
        "ofi+shm://".into()
    }

    cases_with_victims! { #[ignore = "needs libfabric 2: scripts/test-fabrics runs it"] }
}

mod other {
    fn listen() -> String {
        std::env::var(crate::stage::OTHER).expect(crate::stage::OTHER)
    }

    common_cases! { #[ignore = "needs an address in PETASOS_TEST_LISTEN"] }
    cases_with_victims! { #[ignore = "needs an address in PETASOS_TEST_LISTEN"] }
    cases! {
        #[ignore = "needs an address in PETASOS_TEST_LISTEN"]
        shortages::transfers_go_in_messages_while_no_memory_can_be_locked
    }
}
