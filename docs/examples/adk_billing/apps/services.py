from outlive_adk import register_services

register_services()
