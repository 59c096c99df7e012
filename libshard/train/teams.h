/* The ranks that this one works with along each axis of the mesh. */
#ifndef CS_TRAIN_TEAMS_H
#define CS_TRAIN_TEAMS_H

#include "ranks/comm/group.h"
#include "train/network.h"

/* A team that would have only this rank is NULL. */
typedef struct {
    cs_device *device;
    cs_comm *comm;
    cs_team *dp, *tp;
    cs_team *kv; /* the tp ranks that repeat this one's KV head */
} cs_teams;

/* Collective. */
cs_status cs_teams_form(cs_teams *teams, cs_group *group, const cs_network *network);
/* Makes the device's later work wait for every collective so far. */
cs_status cs_teams_follow(const cs_teams *teams);
/* Blocks until the device and the collectives have nothing left to do. */
cs_status cs_teams_finish(const cs_teams *teams);

#endif
