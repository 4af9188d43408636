//! Other users, and other hosts.

use petasos::{ErrorKind, Result};
use petasos_namespaces::Host;
use petasos_tests::process::Child;
use petasos_tests::process::orders::{Order, Setup, Status};

use crate::stage::{CHILD, NOBODY, Stage, eventually, is_root, must, start};

type Identity = (Option<u32>, Option<u32>);

fn ask_who(client: &mut Child, server: &Child) -> Result<Identity> {
    client.ask(Order::AskWho(server.addr.to_string()))
}

#[test]
fn handler_learns_the_callers_user_and_process_only_where_the_kernel_vouches() {
    for listen in ["shm://", "tcp://"] {
        Stage::new(listen).run(|stage| {
            let (server, mut client) = (stage.server(), start(&stage.client_setup()));
            let known = (Some(rustix::process::geteuid().as_raw()), Some(client.id()));
            let expected = if listen == "shm://" { known } else { (None, None) };
            assert_eq!(ask_who(&mut client, &server), Ok(expected));
        });
    }
}

#[test]
#[ignore = "needs root"]
fn shm_admits_another_user_only_if_told_to() {
    assert!(is_root(), "only root can start another user's process");
    Stage::new("shm://").run(|stage| {
        let child = |user, allow_other_users| {
            let mut setup = Setup { user: Some(user), ..stage.server_setup() };
            setup.config.transports.shm.allow_other_users = allow_other_users;
            start(&setup)
        };
        let (server, guest) = (NOBODY, NOBODY - 1);
        for (mut client, server) in [
            (child(guest, false), child(0, false)),
            (child(guest, true), child(server, false)),
            (child(guest, false), child(server, true)),
            (child(0, true), child(server, false)),
        ] {
            let error = ask_who(&mut client, &server).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
            assert!(error.to_string().contains("allow_other_users") && !error.may_have_run());
        }
        for (mut client, server) in
            [(child(guest, true), child(server, true)), (child(guest, false), child(0, true))]
        {
            assert_eq!(ask_who(&mut client, &server), Ok((Some(guest), Some(client.id()))));
            must(&mut client, Order::Exercise(vec![server.addr.to_string()]));
        }
    });
}

pub fn service_resumes_when_a_partition_heals(stage: Stage) {
    let hosts = Host::pair().unwrap();
    let mut stage = stage.impatient();
    stage.listen = format!("{}://{}:0", stage.scheme(), hosts[0].ip);
    let mut server = Child::start(hosts[0].command(CHILD), &stage.server_setup());
    let mut client = Child::start(hosts[1].command(CHILD), &stage.client_setup());
    must(&mut client, Order::Load(vec![server.addr.to_string()], 1, Default::default()));
    eventually(|| client.status().verified() > 3);

    hosts.iter().for_each(|host| host.set_loss(100).unwrap());
    // There a read holds its buffer until the network is back, and its source for ever.
    let may_keep = stage.scheme() == "ofi+tcp";
    let has_let_go = |status: Status| status.idle || may_keep && status.serving == 0;
    eventually(|| client.status().tally.len() > 1 && has_let_go(server.status()));
    let before = client.status().verified();
    hosts.iter().for_each(|host| host.set_loss(0).unwrap());
    eventually(|| client.status().verified() > before + 3);
    must(&mut client, Order::Rest);
    eventually(|| server.status().idle && (may_keep || client.status().idle));
}
