"""What the other tests assume of the rig."""

from rig.system import has_ended


def test_a_killed_mount_leaves_no_server_to_take_a_request(rig):
    mount = rig.mount()
    server = mount.server_pid
    assert not has_ended(server)
    mount.kill()
    assert has_ended(server)
