//! Faults, overload and bad input, with real processes.
//!
//! `PETASOS_TEST_LISTEN=ADDRESS cargo test -p petasos-tests --test faults other::` runs the cases on
//! one more transport. The soak takes `PETASOS_SOAK_SECONDS`, `_SEED`, `_PAUSE_MS` and `_TIMEOUT_MS`.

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

/// Makes a module of tests for one transport: those that all have, and then its own.
macro_rules! transport {
    ($name:ident, $listen:expr; $($module:ident::$case:ident)*) => {
        mod $name {
            transport! { @run, $listen;
                crowds::flooding_clients_cost_bounded_memory_and_a_newcomer_is_served
                crowds::hundred_thousand_races_of_reply_cancel_and_drop_leak_nothing
                crowds::owner_spinning_on_its_own_lock_does_not_starve_another_process
                crowds::ten_thousand_long_replies_that_nobody_takes_leak_nothing
                kills::forked_copy_cannot_use_or_harm_the_engine
                kills::shutdown_from_a_handler_under_load_drains_and_ends
                memory::memory_mapped_again_at_the_same_address_shows_its_new_bytes
                memory::transfer_past_two_gibibytes_is_exact
                shortages::client_without_descriptors_is_told_so_and_connects_later
                $($module::$case)*
            }
            transport! { @run_with_victims, $listen;
                kills::killed_server_fails_each_call_once
                kills::killed_server_restarts_at_its_address_and_refuses_old_handles
                kills::server_gets_its_buffers_back_from_killed_clients
                kills::ten_thousand_queued_transfers_end_with_their_peer
                stops::deadlines_fire_while_the_server_is_stopped
                stops::late_push_cannot_change_a_reclaimed_buffer
                stops::late_push_cannot_change_borrowed_memory_after_its_scope
            }
        }
    };
    (@$run:ident, $listen:expr; $($module:ident::$case:ident)*) => {
        $(#[test]
        fn $case() {
            if let Some(listen) = Option::<String>::from($listen) {
                crate::stage::Stage::new(listen).$run(crate::$module::$case);
            }
        })*
    };
}

transport! { tcp, "tcp://".to_owned();
    memory::ipv6_address_works_through_text_and_back
    boundaries::service_resumes_when_a_partition_heals
    shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
    shortages::server_without_memory_refuses_pools_and_long_calls_until_it_has_some
}
transport! { shm, "shm://".to_owned();
    crowds::sixty_four_processes_connect_all_to_all_at_once
    memory::bulk_falls_back_when_the_peer_is_not_dumpable
    shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
    shortages::server_without_memory_refuses_pools_and_long_calls_until_it_has_some
    shortages::server_with_one_descriptor_left_lets_a_newcomer_wait
}
transport! { udp, "udp://".to_owned();
    memory::ipv6_address_works_through_text_and_back
    boundaries::service_resumes_when_a_partition_heals
}
transport! { gni_tcp, "gni+tcp://".to_owned();
    memory::ipv6_address_works_through_text_and_back
}
transport! { gni_shm, "gni+shm://".to_owned();
    memory::bulk_falls_back_when_the_peer_is_not_dumpable
}
transport! { ofi_tcp, "ofi+tcp://".to_owned();
    memory::ipv6_address_works_through_text_and_back
    boundaries::service_resumes_when_a_partition_heals
    shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
}
transport! { ofi_tcp_msg, "ofi+tcp+msg://".to_owned();
    memory::ipv6_address_works_through_text_and_back
    boundaries::service_resumes_when_a_partition_heals
    shortages::server_without_descriptors_serves_its_peers_and_later_the_newcomers
}
transport! { ofi_shm, "ofi+shm://".to_owned();
    memory::bulk_falls_back_when_the_peer_is_not_dumpable
}
transport! { other, std::env::var(crate::stage::OTHER).ok();
    shortages::transfers_go_in_messages_while_no_memory_can_be_locked
}
