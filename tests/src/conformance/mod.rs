//! What must hold on every transport, in every progress mode. Each case takes a [`Rig`].
//!
//! [`Rig`]: crate::rig::Rig
#![expect(missing_docs, reason = "a case's name says what it shows")]

pub mod absence;
pub mod arrays;
pub mod atomics;
pub mod calls;
pub mod deadlines;
pub mod exposure;
pub mod handlers;
pub mod insight;
pub mod lifecycle;
pub mod memory_kinds;
pub mod slow_work;
pub mod streams;
pub mod transfers;

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use petasos::{Bytes, CallError, EngineHandle, Error, ErrorKind, Responder, Rpc};

const ECHO: Rpc<Bytes, Bytes> = Rpc::new("test.echo");
/// Answers when the test says so.
const HOLD: Rpc<u64, u64> = Rpc::new("test.hold");

fn serve_echo(engine: &EngineHandle) {
    engine.register(ECHO, async |_, bytes| Ok(bytes)).unwrap();
}

/// The calls of [`HOLD`] that have started and are not answered.
#[derive(Clone, Default)]
struct Held(Arc<Mutex<Vec<Tagged>>>);

type Tagged = (u64, Responder<u64>);

impl Held {
    fn serve(engine: &EngineHandle) -> Self {
        Self::serve_as(engine, HOLD)
    }

    fn serve_as(engine: &EngineHandle, rpc: Rpc<u64, u64>) -> Self {
        let held = Self::default();
        let list = held.0.clone();
        engine
            .register_deferred(rpc, move |_, tag, responder| {
                list.lock().unwrap().push((tag, responder))
            })
            .unwrap();
        held
    }

    fn tags(&self) -> Vec<u64> {
        self.0.lock().unwrap().iter().map(|(tag, _)| *tag).collect()
    }

    fn release(&self) {
        let held = std::mem::take(&mut *self.0.lock().unwrap());
        held.into_iter().for_each(|(tag, responder)| responder.send(Ok(tag)));
    }
}

/// The error of a call that failed, checked for its kind and for `words`.
#[track_caller]
fn failure<T: Debug, E: Debug>(
    result: Result<T, CallError<E>>,
    kind: ErrorKind,
    words: &str,
) -> Error {
    match result {
        Err(CallError::Failed(error)) => refusal::<()>(Err(error), kind, words),
        other => panic!("expected {kind:?}, got {other:?}"),
    }
}

/// The same for any other operation.
#[track_caller]
fn refusal<T>(result: petasos::Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.err().unwrap_or_else(|| panic!("expected {kind:?}, but it succeeded"));
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} and \"{words}\", got {error:?}"
    );
    error
}

/// Instantiates the suite for each of the four real progress modes. `$rig` is a function from a
/// [`Mode`](crate::rig::Mode) to a `Rig`. An attribute before the name, such as `#[ignore]`, goes on
/// every case.
#[macro_export]
macro_rules! conformance {
    ($(#[$attribute:meta])* $name:ident, $rig:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            $crate::conformance_in!($(#[$attribute])* background, ($rig)($crate::rig::Mode::Background));
            $crate::conformance_in!($(#[$attribute])* spin, ($rig)($crate::rig::Mode::Spin));
            $crate::conformance_in!($(#[$attribute])* manual, ($rig)($crate::rig::Mode::Manual));
            $crate::conformance_in!($(#[$attribute])* descriptor, ($rig)($crate::rig::Mode::Descriptor));
        }
    };
}

/// Instantiates the suite once. `$rig` is a `Rig`.
#[macro_export]
macro_rules! conformance_in {
    ($(#[$attribute:meta])* $name:ident, $rig:expr) => {
        $crate::conformance_in! { @cases [$(#[$attribute])*] $name, $rig;
            arrays {
                records_move_in_place_and_shared_ones_stay_readable
                shapes_on_either_side_agree_with_their_indices
                parts_of_a_shape_and_a_shape_of_a_plain_handle_are_exact
                wrong_shapes_and_sizes_are_errors_that_name_both
                shape_is_filled_in_parts_from_offset_zero_on
                ranges_move_whole_elements_however_they_cut_them
                shape_with_more_runs_than_memory_could_list_is_refused_at_once
                scope_lends_several_pieces_and_outlasts_forgetting_and_a_panic
                foreign_memory_is_released_once_however_its_use_ends
                read_write_handle_is_read_modified_and_written_in_one_call
            }
            atomics {
                atomics_of_both_sizes_yield_the_old_value
                remote_and_local_additions_are_all_counted_once
                owner_spinning_on_its_own_word_lets_a_remote_unlock_through
            }
            calls {
                arguments_and_replies_of_any_size_arrive_whole
                wait_await_and_start_agree
                calls_beyond_the_credits_wait_and_start_in_order
                application_errors_keep_their_type
                mismatched_definitions_are_errors_that_name_the_rpc
                messages_over_the_limit_are_refused_and_the_link_lives
                oversized_one_way_call_arrives_though_it_and_its_engine_are_dropped
                threads_share_an_engine
                statistics_count_calls_and_errors
            }
            deadlines {
                deadline_ends_the_wait_and_says_whether_the_call_left
                nested_calls_inherit_the_deadline_unless_detached
                dropping_a_call_cancels_it_all_the_way_down
                expired_work_is_never_started
                racing_reply_cancel_and_drop_leave_nothing_behind
            }
            exposure {
                owner_checks_key_bounds_and_permission
                handle_is_an_error_after_reclaim_even_if_its_slot_is_reused
                inline_data_serves_only_the_call_that_carried_it
                reclaim_in_the_midst_of_transfers_is_final
                dropped_transfers_give_their_buffers_back
                scope_over_borrowed_memory_outlasts_a_panic
            }
            handlers {
                panicking_handler_fails_its_call_and_the_server_goes_on
                blocking_handlers_share_a_bounded_pool_and_may_wait
                waiting_inside_an_async_handler_is_an_error_and_not_a_hang
                deferred_reply_comes_from_another_thread_and_a_dropped_one_is_an_error
                services_are_separate_and_can_be_unregistered
                two_names_with_one_hash_cannot_both_be_served
                handler_calls_its_own_engine_even_at_the_limit
                handlers_run_on_the_programs_executor
                limits_hold_and_a_newcomer_is_served_before_the_backlog
            }
            insight {
                every_kind_of_handler_answers_old_and_new_callers_as_it_was_called
                handles_travel_with_named_fields
                trace_goes_down_a_chain_of_calls_and_to_no_other
                status_shows_what_holds_a_server_up_though_no_place_is_free
            }
            lifecycle {
                server_sees_peers_come_and_go_and_can_call_them
                shutdown_refuses_new_calls_and_drains_the_rest
                shutdown_from_a_handler_cancels_what_outlasts_the_grace_period
                dropping_an_engine_ends_its_operations_and_frees_its_memory
                old_peer_reaches_a_restarted_server_and_old_handles_do_not
                only_peers_with_the_secret_reach_handlers_or_memory
            }
            memory_kinds {
                heap_exchanges_with_every_kind
                pool_exchanges_with_every_kind
                file_exchanges_with_every_kind
                device_exchanges_with_every_kind
                failing_file_fails_its_transfer_on_either_side
            }
            slow_work {
                offloaded_step_leaves_the_loop_free_and_its_panic_fails_it_alone
                limit_of_one_rpc_holds_up_no_other
            }
            streams {
                many_streams_pass_through_a_small_pool
                empty_pool_means_waiting_in_turn
                stream_that_failed_never_seems_to_end_well
            }
            transfers {
                server_pulls_and_pushes_heap_and_pool_memory
                transfer_of_many_pieces_is_exact_with_a_checksum
                segments_slices_and_ranges_agree_with_a_byte_array
                offsets_are_kept_and_what_does_not_fit_is_refused
                forced_method_works_or_fails_before_any_byte_moves
                servers_write_disjoint_parts_of_one_buffer
                third_server_pulls_from_the_client_only_if_it_opted_in
            }
        }
    };
    (@cases $attributes:tt $name:ident, $rig:expr; $($module:ident { $($case:ident)* })*) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            fn run(case: fn(&$crate::rig::Rig)) {
                $crate::rig::with_watchdog(|| case(&$rig));
            }

            $($($crate::conformance_in! { @case $attributes $module::$case })*)*
        }
    };
    (@case [$(#[$attribute:meta])*] $module:ident::$case:ident) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            run($crate::conformance::$module::$case);
        }
    };
}
